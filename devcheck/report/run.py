"""A saved run: all that a report needs, with no reference to any other file."""

from typing import Any, Literal

from msgspec import Struct, field

from ..diagnosis.coverage import Checked
from ..diagnosis.findings import Finding, Site
from ..diagnosis.occupancy import Survey
from ..diagnosis.timeline import Timeline, Waiting

FORMAT = 1

Status = Literal["reproduced", "not-affected", "skipped", "failed"]


class RankText(Struct):
    ranks: list[int]
    text: str


class Holding(Struct):
    rank: int | None  # None for a process that is no rank
    gpu: int
    used_bytes: int | None = None  # the most that NVML showed
    own: bool | None = None


class GpuTable(Struct):
    kind: Literal["none", "virtual", "real"] = "none"
    holdings: list[Holding] = []
    unknowns: list[str] = []


class Outcome(Struct, kw_only=True):
    """What came of one watched job."""

    findings: list[Finding] = []
    status: int | None = None  # the command's own
    stopped: Literal["", "proof", "stop-after", "timeout", "SIGINT", "SIGTERM"] = ""
    gaps: list[str] = []  # what devcheck could not check
    beyond_emulation: bool = False  # the first gap is a limit of the virtual GPUs
    notices: list[str] = []
    gpus: GpuTable = field(default_factory=GpuTable)
    ranks: int = 0
    collectives: int = 0
    checked: Checked | None = None
    stacks: list[Site] = []  # where the ranks were when the job was interrupted
    seconds: float = 0
    versions: dict[str, str] = {}
    tracebacks: list[RankText] = []
    logs: list[RankText] = []
    timeline: Timeline | None = None
    waits: list[Waiting] = []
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
    releases: list[str] = []  # with `--original`: those of the buggy and of the fixed path


class Run(Struct, kw_only=True):
    format: int = FORMAT
    kind: Literal["watch", "run", "attach", "probe"]
    command: list[str]
    started: str
    finished: bool = False
    versions: dict[str, str] = {}
    environment: dict[str, str] = {}
    outcome: Outcome | None = None
    change: str = ""  # what a bisection found
    survey: Survey | None = None
    scenarios: list[ScenarioResult] = []
