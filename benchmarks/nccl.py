"""torch's CUDA build over the stand-in, which `make standin` builds: what watching costs, and how soon a hang ends."""

import json
import sys
import tempfile
from pathlib import Path

from measuring import PROGRAMS, interleaved, output, ratios, show, spread, torchrun
from verdict import since_hang

ENVIRONMENT = Path(sys.prefix)
WATCH = ["devcheck", "watch", "--"]


def on_standin(watcher: list[str], ranks: int, program: str, *arguments: object, expect: int = 0, **more: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"LD_PRELOAD={ENVIRONMENT}/standin/libcuda.so.1", f"STANDIN_DIR={folder}", f"STANDIN_GPUS={ranks}"]
        command = [*watcher, "env", *settings, *torchrun(ranks), PROGRAMS / program, *arguments]
        return output(*command, expect=expect, **more)


def issuing() -> None:
    def times(watcher: list[str]) -> dict[str, float]:
        return json.loads(on_standin(watcher, 1, "issuing.py"))

    rounds = [(times(WATCH), times([])) for _ in range(5)]
    for name in rounds[0][0]:
        watched, plain = ([each[side][name] for each in rounds] for side in (0, 1))
        show(f"NCCL: issuing {name}", spread(watched, " µs", 1e6), f"{spread(ratios(watched, plain))} of unwatched")


def steps() -> None:
    for kernel_ms, what in ((40, "a GPU that takes 40 ms"), (0, "a GPU that takes no time")):

        def step(watcher: list[str], kernel_ms: int = kernel_ms) -> float:
            printed = on_standin(watcher, 2, "training.py", "transformer", KERNEL_MS=str(kernel_ms), STANDIN_SLEEPY="1")
            return json.loads(printed)["transformer"]

        times = interleaved(5, plain=lambda: step([]), watched=lambda: step(WATCH))
        share = spread(ratios(times["watched"], times["plain"]))
        show(f"NCCL: DDP step, {what}", spread(times["watched"], " ms", 1e3), f"{share} of plain")


def main() -> None:
    if not (ENVIRONMENT / "standin/libcuda.so.1").exists():
        raise SystemExit("the benchmark `nccl` needs the stand-in: run `make standin`")
    for ranks in (2, 4):
        delays = [since_hang(on_standin(WATCH, ranks, "nccl_hang.py", expect=1)) for _ in range(5)]
        show(f"NCCL: hang to exit, {ranks} ranks", spread(delays, " s"), "NCCL's timeout: 600 s")
    issuing()
    steps()
