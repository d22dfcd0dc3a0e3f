"""The reference library, beside torchmetrics, Accelerate and torch."""

import json

from measuring import PROGRAMS, output, show, spread, torchrun

FIGURES = {
    "list": ("sync of list states of 1,000 entries", "torchmetrics"),
    "collection": ("sync of a collection of 10 metrics", "torchmetrics"),
    "leaves": ("`all_gather` of 20 leaves", "Accelerate"),
}


def compare(figure: str, pairs: list[list[float]], peer: str) -> None:
    faster = spread([theirs / ours for ours, theirs in pairs])
    show(figure, spread([ours for ours, _ in pairs], " ms", 1e3), f"{faster} times faster than {peer}")


def main() -> None:
    measured = json.loads(output(*torchrun(2), PROGRAMS / "syncing.py"))
    for name, (figure, peer) in FIGURES.items():
        compare(figure, measured[name], peer)
    for name, (time, memory) in measured["growth"].items():
        show(f"{FIGURES[name][0]}, 10 times the size", f"{time:.1f} times the time, {memory:.1f} times Python's memory")
    splitting = output("devcheck", "watch", "--virtual-gpus", 2, "--", "python", PROGRAMS / "splitting.py")
    for figure, pairs in json.loads(splitting).items():
        compare(f"{figure}, on virtual GPUs", pairs, "torch")
