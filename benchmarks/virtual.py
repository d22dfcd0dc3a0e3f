"""A training step on virtual GPUs, beside the plain CPU."""

import json

from measuring import PROGRAMS, interleaved, output, ratios, show, spread

FIGURES = {"transformer": "small transformer", "resnet": "small ResNet", "mlp": "32-wide MLP", "memory": "peak memory"}


def train(*watcher: str) -> dict[str, float]:
    return json.loads(output(*watcher, "python", PROGRAMS / "training.py", "transformer", "resnet", "mlp"))


def main() -> None:
    runs = interleaved(3, cpu=train, virtual=lambda: train("devcheck", "watch", "--virtual-gpus", "1", "--"))
    for name, figure in FIGURES.items():
        virtual, cpu = ([run[name] for run in runs[kind]] for kind in ("virtual", "cpu"))
        value = spread(virtual, " MB", 1e-3) if name == "memory" else spread(virtual, " ms", 1e3)
        show(f"on a virtual GPU: {figure}", value, f"{spread(ratios(virtual, cpu))} of plain CPU")
