"""What the benchmarks share: interleaved rounds, and one line for each figure."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

PROGRAMS = Path(__file__).with_name("programs")
Samples = list[float]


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


def spread(samples: Samples, unit: str = "", scale: float = 1) -> str:
    low, middle, high = (scale * value for value in (min(samples), statistics.median(samples), max(samples)))
    return f"{_digits(middle)}{unit} ({_digits(low)} to {_digits(high)})"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def ratios(ours: Samples, theirs: Samples) -> Samples:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def show(figure: str, value: str, beside: str = "") -> None:
    print(f"| {figure} | {value} | {beside} |", flush=True)
