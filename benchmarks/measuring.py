"""What the benchmarks share: interleaved rounds, and one line for each figure."""

import os
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

PROGRAMS = Path(__file__).with_name("programs")
Samples = list[float]
TURN_S = 0.25


def torchrun(ranks: int) -> list[str]:
    return ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]


def output(*command: object, expect: int = 0, **environment: str) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env={**os.environ, **environment})
    if done.returncode != expect:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats


def interleaved(rounds: int, **measures: Callable[[], float]) -> dict[str, Samples]:
    """Each measure once a round, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, Samples] = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            samples[name].append(measure())
    return samples


def taking_turns(*commands: list[object]) -> Samples:
    """The seconds that each command works between the two lines that it prints.

    The machine's speed changes from one second to the next. So all start at once, and then only one runs at a time, in
    short turns. After its first line each must wait for the file `go`.
    """
    Path("go").unlink(missing_ok=True)
    jobs = [psutil.Popen(list(map(str, each)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for each in commands]
    [job.stdout.readline() for job in jobs]
    trees, worked = {job: [job, *job.children(recursive=True)] for job in jobs}, dict.fromkeys(jobs, 0.0)
    [process.suspend() for tree in trees.values() for process in tree]
    Path("go").touch()
    while trees:
        for job, tree in list(trees.items()):
            [process.resume() for process in tree]
            start = time.perf_counter()
            if select.select([job.stdout], [], [], TURN_S)[0]:
                worked[job] += time.perf_counter() - start
                job.communicate()
                del trees[job]
            else:
                [process.suspend() for process in tree]
                worked[job] += time.perf_counter() - start
    if any(job.returncode for job in jobs):
        raise RuntimeError(f"one of {commands} has failed")
    return list(worked.values())


def spread(samples: Samples, unit: str = "", scale: float = 1) -> str:
    low, middle, high = (scale * value for value in (min(samples), statistics.median(samples), max(samples)))
    return f"{_digits(middle)}{unit} ({_digits(low)} to {_digits(high)})"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ratios(ours: Samples, theirs: Samples) -> Samples:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def show(figure: str, value: str, beside: str = "") -> None:
    print(f"| {figure} | {value} | {beside} |", flush=True)
