"""Judges a scenario's paths against the single-process result."""

import math
from typing import Any, NamedTuple

from ...checks.outcome import Outcome
from ...report.run import Status
from .scenario import WRONG_RESULT, Settings


def difference(value: Any, expected: Any) -> float | None:
    """The largest between two results' numbers, or None where they differ in anything else."""
    if isinstance(value, dict) and isinstance(expected, dict) and value.keys() == expected.keys():
        return difference([value[key] for key in expected], list(expected.values()))
    if isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        parts = [difference(*pair) for pair in zip(value, expected, strict=True)]
        return None if None in parts else max((part for part in parts if part), default=0.0)
    if value == expected:
        return 0.0
    if not all(type(each) in (int, float) for each in (value, expected)):
        return None
    try:
        distance = float(abs(value - expected))
    except OverflowError:  # an integer beyond any float
        return None
    return distance if math.isfinite(distance) else None


class Flaw(NamedTuple):
    """Why a path did not give the expected result. It is false if there is none."""

    text: str = ""
    finding: str = ""  # the code that it showed, or `WRONG_RESULT`

    def __bool__(self) -> bool:
        return bool(self.text)


def flaw(outcome: Outcome, settings: Settings) -> Flaw:
    if outcome.findings:
        return Flaw(f"got {outcome.findings[0].code}", outcome.findings[0].code)
    if outcome.gaps:
        return Flaw(f"could not be checked: {outcome.gaps[0]}")
    if outcome.status:
        return Flaw(f"exited with {outcome.status}")
    if outcome.result is None:
        return Flaw("printed no `result:` line")
    is_right = outcome.difference is not None and outcome.difference <= settings.tolerance
    return Flaw() if is_right else Flaw("gave a wrong result", WRONG_RESULT)


def judge(buggy: Outcome | None, fixed: Outcome | None, settings: Settings) -> tuple[Status, str]:
    if fixed and (problem := flaw(fixed, settings)):
        return "failed", f"the fixed path {problem.text}"
    if buggy is None:
        return "reproduced", "only the fixed path was run"
    problem = flaw(buggy, settings)
    if problem.finding == settings.finding:
        return "reproduced", ""
    if problem:
        return "failed", f"the buggy path should show {settings.finding}, and {problem.text}"
    return "not-affected", "the buggy path too gives the single-process result"
