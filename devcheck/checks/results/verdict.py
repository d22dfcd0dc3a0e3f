"""Equal, different, or not comparable. A difference counts only if both runs were seen to be given the same."""

from msgspec import Struct

from ...model.scripts import Scripts
from ...protocol.comparison import Caveat
from .. import wording
from ..findings import Finding
from . import differences, measures
from .differences import Evidence

MOST_LAYERS = 40

_NEUTRALISED: dict[Caveat, str] = {
    "dropout": "dropout was off",
    "batch-norm": "BatchNorm used its running statistics",
    "loss-scale": "GradScaler began from a small scale",
    "workers": "loaders had no workers",
}
_OBSTACLES: dict[Caveat, str] = {
    "batch-statistics": "a BatchNorm without running statistics depends on the batch; use SyncBatchNorm, or track them",
    "draw": "{} drew other numbers than the ranks did; draw with torch, a row for each sample, or switch it off",
    "samples": "the ranks' samples could not be handed over ({}); return tensors from the data set",
    "weights": "the runs did not begin from the same weights; load them before the first forward",
    "parameters": "the optimizers hold other parameters, as where each rank steps its own part; use DDP or FSDP",
}
_OTHER_INPUTS = "they were not given the same samples at step {}; load them with a DataLoader, or slice one batch"


class Point(Struct):
    """One step. A norm that is not finite is None."""

    job_norm: float | None  # of the gradients
    baseline_norm: float | None
    job_rate: float
    baseline_rate: float
    difference: float  # the largest relative one among the gradients


class Comparison(Struct):
    result: str  # "equal", "differs" or "not compared"
    baseline: list[str]  # its command
    steps: list[Point] = []
    values: int = 0  # of evaluations
    layers: list[tuple[str, float]] = []  # the gradients' relative differences, at the first step that differs


def judge(evidence: Evidence, command: list[str], scripts: Scripts) -> tuple[Comparison, list[Finding], str]:
    """Also why the runs cannot be compared, if so. The notes are added to `evidence`."""
    difference = differences.first_difference(evidence)
    until = difference.step if difference else float("inf")
    obstacle = _obstacle(evidence, until, is_different=bool(difference))
    result = "not compared" if obstacle else "differs" if difference else "equal"
    comparison = Comparison(result, command, _points(evidence), len(evidence.values), _layers(evidence, until))
    caveats = {each.caveat for each in evidence.caveats}
    if done := [text for caveat, text in _NEUTRALISED.items() if caveat in caveats]:
        evidence.notes.append(f"in both runs, {' and '.join(done)}")
    if "batch-norm" in caveats:
        evidence.notes.append(
            "in real training, BatchNorm takes each rank's own statistics, unless it is SyncBatchNorm"
        )
    if "full" in caveats:
        evidence.notes.append(f"only {wording.count(len(evidence.steps), 'step')} fitted in the temporary folder")
    found = [differences.finding(difference, evidence.ranks, scripts)] if difference and not obstacle else []
    return comparison, found, obstacle


def _obstacle(evidence: Evidence, until: float, is_different: bool) -> str:
    """Weights or draws that were not handed over do no harm if the runs agree all the same."""
    for each in evidence.caveats:
        is_fatal = each.caveat in ("samples", "parameters") or is_different
        if each.caveat in _OBSTACLES and each.step <= until and is_fatal:
            return _OBSTACLES[each.caveat].format(each.detail)
    unlike = [each for each in evidence.steps if not each.has_same_inputs and each.step <= until]
    if unlike and is_different:
        return _OTHER_INPUTS.format(evidence.number(unlike[0]))
    return "" if evidence.steps else "no step of a torch optimizer was seen in both runs"


def _points(evidence: Evidence) -> list[Point]:
    def finite(value: float) -> float | None:
        return value if value < float("inf") else None

    return [
        Point(
            job_norm=finite(measures.total(each.gradients, "job")),
            baseline_norm=finite(measures.total(each.gradients, "baseline")),
            job_rate=each.rates[0],
            baseline_rate=each.own_rates[0],
            difference=min(measures.largest(each.gradients), 2),
        )
        for each in evidence.steps
        if each.optimizer == 0
    ]


def _layers(evidence: Evidence, until: float) -> list[tuple[str, float]]:
    record = next((each for each in evidence.steps if each.step >= until), None) or next(iter(evidence.steps), None)
    sizes = list(measures.relative(record.gradients).items()) if record else []
    return [(name, min(size, 2)) for name, size in sizes[:: len(sizes) // MOST_LAYERS + 1]]
