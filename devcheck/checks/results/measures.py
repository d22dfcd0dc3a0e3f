"""When two runs' numbers differ by more than rounding, and what the pattern of a difference means."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...protocol.comparison import ComparedRecord, Measure

SMALL_SHARE = 0.01  # of the whole model's norm: below that, a parameter's own may be nothing but rounding


class Tolerance(NamedTuple):
    """Relative differences. A unit on the edge of a ReLU can flip by rounding, so a small one must come again."""

    repeated: float
    once: float


def tolerance(is_narrow: bool) -> Tolerance:
    return Tolerance(5e-2, 0.3) if is_narrow else Tolerance(1e-3, 5e-2)


def total(measures: Sequence[Measure], field: str) -> float:
    return math.hypot(*(float(getattr(each, field)) for each in measures))


def relative(measures: Sequence[Measure]) -> dict[str, float]:
    """By parameter. Infinite where only one run has a NaN, and 0 where both have."""
    floor = SMALL_SHARE * total([each for each in measures if math.isfinite(float(each.baseline))], "baseline")
    found = {}
    for name, *texts in measures:
        job, baseline, difference, noise = map(float, texts)
        if math.isfinite(job) and math.isfinite(baseline):
            found[name] = max(0, difference - 2 * noise) / (max(job, baseline, floor) or 1)
        else:
            found[name] = math.inf if math.isfinite(job) or math.isfinite(baseline) else 0
    return found


def largest(measures: Sequence[Measure]) -> float:
    return max(relative(measures).values(), default=0)


def factor(measures: Sequence[Measure], within: float) -> float | None:
    """If the job's are the baseline's times one number, that number."""
    job, baseline, difference = (total(measures, field) for field in ("job", "baseline", "difference"))
    is_parallel = baseline and abs(difference - abs(job - baseline)) <= within * difference
    return job / baseline if is_parallel else None


def multiple(ratio: float, ranks: int, within: float) -> str:
    """`2 times`, `1/2 of` or `√2 times`, if the ratio is such a function of the number of ranks."""
    known = {ranks: f"{ranks} times", 1 / ranks: f"1/{ranks} of", math.sqrt(ranks): f"√{ranks} times"}
    return next((text for value, text in known.items() if ranks > 1 and math.isclose(ratio, value, rel_tol=within)), "")


def is_faster(steps: list[ComparedRecord], group: int, times: int, scale: float) -> bool:
    """Whether the job's rate at each step is the baseline's at `times` that step."""
    pairs = [(steps[at].rates[group], scale * each.own_rates[group]) for at, each in enumerate(steps[::times])]
    return len(pairs) > 1 and all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-12) for pair in pairs)
