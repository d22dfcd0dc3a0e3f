"""What came of one job, as every command saves it."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from ..model.gpus import strays_in_survey
from ..model.job import Job
from ..model.scripts import Site
from ..protocol.processes import FaultRecord
from . import gaps, timeline, wording
from .findings import Finding
from .registry import COVERAGE, Checked, Conclusion
from .timeline import Timeline, Waiting

MOST_SURVIVED = 5

Stopped = Literal["", "proof", "stop-after", "timeout", "steps", "SIGINT", "SIGTERM"]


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
    stopped: Stopped = ""
    gaps: list[str] = []  # what devcheck could not check
    beyond_emulation: bool = False  # the first gap is a limit of the virtual GPUs
    notices: list[str] = []
    gpus: GpuTable = field(default_factory=GpuTable)
    ranks: int = 0
    collectives: int = 0
    checked: Checked | None = None
    stacks: list[Site] = []  # where the ranks were when the job was interrupted
    states: list[RankText] = []  # what a log or dump shows of each rank
    seconds: float = 0
    versions: dict[str, str] = {}
    tracebacks: list[RankText] = []
    logs: list[RankText] = []
    timeline: Timeline | None = None
    waits: list[Waiting] = []
    result: Any = None  # of a scenario's path
    difference: float | None = None  # the largest, from the single-process result

    @property
    def is_interrupted(self) -> bool:
        return self.stopped in ("SIGINT", "SIGTERM")

    def failing(self, strict: bool) -> list[Finding]:
        return [each for each in self.findings if each.severity == "error" or (strict and each.severity == "warning")]


def brief_outcome(job: Job, conclusions: list[Conclusion]) -> Outcome:
    """It is cheap enough to make at each verdict."""
    findings = [each.finding for each in conclusions]
    return Outcome(findings=findings, ranks=job.ranks, collectives=job.collectives, notices=gaps.partial_view(job))


def outcome_of(
    job: Job,
    conclusions: list[Conclusion],
    status: int | None = None,
    stopped: Stopped = "",
    survived: Sequence[Finding] = (),
) -> Outcome:
    outcome = brief_outcome(job, conclusions)
    outcome.status, outcome.stopped, outcome.versions = status, stopped, job.versions
    outcome.notices = [*job.notices, *outcome.notices, *gaps.old_releases(job)]
    outcome.notices += [f"the command went on after this: {each.summary}" for each in survived[:MOST_SURVIVED]]
    outcome.gpus = _gpu_table(job)
    if job.outside.stacks:
        folded = wording.fold(job.outside.stacks, lambda sample: sample)
        outcome.tracebacks = [RankText(ranks, sample.text) for ranks, sample in folded]
        return outcome
    outcome.gaps = gaps.gaps(job, has_succeeded=status == 0 and not stopped)
    outcome.beyond_emulation = bool(gaps.limit_met(job))
    outcome.tracebacks = _tracebacks(job, is_stopped=bool(stopped))
    outcome.timeline, outcome.waits = timeline.timeline(job, conclusions), timeline.waits(job, conclusions)
    outcome.checked = Checked()
    for count in COVERAGE:
        count(job, outcome.checked)
    return outcome


def _tracebacks(job: Job, is_stopped: bool) -> list[RankText]:
    texts = {}
    for process in (each for each in job.processes if not each.role.is_launcher):
        failure = process.ending.failure or (process.trouble.unwound if is_stopped else None)
        if text := failure.traceback if failure else process.ending.fault_text:
            texts[process.assigned_rank or 0] = text
    own = [RankText([], fault.record.traceback) for fault in list(job.events(FaultRecord))[:1]]
    return [RankText(ranks, text) for ranks, text in wording.fold(texts, lambda text: text)] + own


def _gpu_table(job: Job) -> GpuTable:
    survey = job.outside.survey
    numbers, holdings, unknowns = {gpu.uuid: gpu.number for gpu in survey.gpus}, [], list(survey.unknowns)
    if not job.processes:
        holdings = [Holding(each.rank, gpu.number, each.used_bytes) for gpu in survey.gpus for each in gpu.processes]
        unknowns += strays_in_survey(survey).unknowns
    for process in (each for each in job.processes if not each.role.is_launcher):
        own = process.gpus.own
        for uuid, context in process.gpus.contexts.items():
            number = next(each for each in (numbers.get(uuid), context.number, context.index, 0) if each is not None)
            used_bytes = process.gpus.peak_bytes.get(uuid)
            holdings.append(Holding(process.assigned_rank, number, used_bytes, uuid in own if own else None))
    return GpuTable("virtual" if job.setting.virtual else "real" if holdings or numbers else "none", holdings, unknowns)
