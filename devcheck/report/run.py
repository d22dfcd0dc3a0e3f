"""A saved run: all that a report needs, with no reference to any other file."""

from typing import Any, Literal

from msgspec import Struct

from ..checks.outcome import Outcome
from ..checks.results.verdict import Comparison
from ..model.gpus import Survey

FORMAT = 1

Status = Literal["reproduced", "not-affected", "skipped", "failed"]


class ScenarioResult(Struct, kw_only=True):
    name: str
    status: Status
    summary: str = ""
    reason: str = ""
    ranks: int = 0
    expected: Any = None
    buggy: Outcome | None = None
    fixed: Outcome | None = None
    diff: str = ""
    releases: list[str] = []  # with `--original`: those of the buggy and of the fixed path


class Run(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["watch", "run", "attach", "probe", "compare", "triage"]
    command: list[str]
    started: str
    finished: bool = False
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    outcome: Outcome | None = None
    change: str = ""  # what a bisection found
    comparison: Comparison | None = None
    survey: Survey | None = None
    scenarios: list[ScenarioResult] = []
