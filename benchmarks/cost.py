"""What watching costs a job."""

import statistics
import subprocess
import time

import psutil
from measuring import PROGRAMS, interleaved, output, ratios, seconds, show, spread, taking_turns, torchrun

WATCH = ["devcheck", "watch", "--"]
STEPS = 150  # in programs/training.py


def collective(watcher: list[str], ranks: int, count: int, depth: int = 0, **environment: str) -> float:
    return float(
        output(*watcher, *torchrun(ranks), PROGRAMS / "collectives.py", count, depth, **environment).split()[-1]
    )


def added(samples: dict[str, list[float]], name: str, base: str = "plain") -> list[float]:
    return [each - plain for each, plain in zip(samples[name], samples[base], strict=True)]


def collectives() -> None:
    """With two ranks the scheduler's noise is larger than the cost, which a group of one shows alone."""
    times = interleaved(
        5,
        pair=lambda: collective([], 2, 500),
        detail=lambda: collective([], 2, 300, TORCH_DISTRIBUTED_DEBUG="DETAIL"),
        plain=lambda: collective([], 1, 10_000),
        watched=lambda: collective(WATCH, 1, 10_000),
        deep=lambda: collective(WATCH, 1, 10_000, 60),
    )
    detail = added(times, "detail", "pair")
    show(
        "a small all-reduce on 2 ranks, unwatched",
        spread(times["pair"], " µs", 1e6),
        f"DETAIL adds {spread(detail, ' µs', 1e6)}",
    )
    for name, figure in (("watched", "watching adds"), ("deep", "watching adds, 60 frames deep")):
        share = statistics.median(detail) / statistics.median(added(times, name))
        show(figure, spread(added(times, name), " µs", 1e6), f"1/{share:.0f} of what DETAIL adds")


def steps() -> None:
    training = ["env", "TURNS=1", *torchrun(2), PROGRAMS / "training.py", "transformer"]
    plain, watched = zip(*(taking_turns(training, [*WATCH, *training]) for _ in range(7)), strict=True)
    share = spread(ratios(watched, plain))
    show("DDP step of a small transformer, watched", spread(watched, " ms", 1e3 / STEPS), f"{share} of plain")


def watchdogs_share() -> float:
    command = [*WATCH, *torchrun(2), PROGRAMS / "collectives.py", "1200", "0", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        time.sleep(1)
        return psutil.Process(job.pid).cpu_percent(interval=10)


def main() -> None:
    collectives()
    steps()
    importing = ["python", "-c", "import torch"]
    starts = interleaved(
        5,
        plain=lambda: seconds(lambda: output(*importing)),
        watched=lambda: seconds(lambda: output(*WATCH, *importing)),
    )
    show("start-up and exit grow by", spread(added(starts, "watched"), " s"), f"plain: {spread(starts['plain'], ' s')}")
    show("watchdog at 100 collectives a second", f"{watchdogs_share():.1f}% of a core")
