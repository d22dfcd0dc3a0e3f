"""A saved run: all that a report needs, with no reference to any other file."""

from typing import Any, Literal

from msgspec import Struct

from ..diagnosis.findings import Finding

FORMAT = 1

Status = Literal["reproduced", "not-affected", "skipped", "failed"]


class RankText(Struct):
    ranks: list[int]
    text: str


class Outcome(Struct, kw_only=True):
    """What came of one watched job."""

    findings: list[Finding] = []
    status: int | None = None  # the command's own
    stopped: Literal["", "proof", "timeout", "SIGINT", "SIGTERM"] = ""
    gaps: list[str] = []  # what devcheck could not check
    notices: list[str] = []
    ranks: int = 0
    collectives: int = 0
    seconds: float = 0
    versions: dict[str, str] = {}
    tracebacks: list[RankText] = []
    logs: list[RankText] = []
    result: Any = None  # of a scenario's path
    difference: float | None = None  # the largest, from the single-process result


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


class Run(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["watch", "run"]
    command: list[str]
    started: str
    finished: bool = False
    versions: dict[str, str] = {}
    outcome: Outcome | None = None
    scenarios: list[ScenarioResult] = []
