"""Where the points of a comparison's plots lie, in a box that the page draws."""

from collections.abc import Sequence
from typing import NamedTuple

from ...checks.results.verdict import Comparison

WIDTH, HEIGHT = 320, 100


class Plot(NamedTuple):
    title: str
    top: str  # the value at the upper edge; the lower one is 0
    lines: dict[str, str]  # the points of an SVG polyline, by the run


def _plot(title: str, **series: Sequence[float | None]) -> Plot:
    top = max((each for values in series.values() for each in values if each), default=1)

    def points(values: Sequence[float | None]) -> str:
        pairs = ((at / max(1, len(values) - 1), each / top) for at, each in enumerate(values) if each is not None)
        return " ".join(f"{WIDTH * x:.1f},{HEIGHT * (1 - y):.1f}" for x, y in pairs)

    return Plot(title, f"{top:.3g}", {name: points(values) for name, values in series.items()})


def by_step(comparison: Comparison) -> list[Plot]:
    def of(field: str) -> list[float | None]:
        return [getattr(each, field) for each in comparison.steps]

    return [
        _plot("Norm of the gradients", job=of("job_norm"), baseline=of("baseline_norm")),
        _plot("Learning rate", job=of("job_rate"), baseline=of("baseline_rate")),
        _plot("Largest relative difference of a gradient", job=of("difference")),
    ]
