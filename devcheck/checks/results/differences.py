"""`result-differs`: the first thing, in the order of cause, that the job computes differently from its baseline."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...model.scripts import Scripts
from ...protocol.comparison import CaveatRecord, ComparedRecord, EvaluatedRecord, Measure
from ...protocol.values import Stack
from .. import wording
from ..findings import Code, Finding, Quantity
from . import measures

RESULT_DIFFERS = Code("result-differs", "error")
MOST_NAMES = 3
RATE_NOISE, METRIC_NOISE, NARROW_METRIC_NOISE = 1e-4, 1e-4, 2e-2


class Difference(NamedTuple):
    step: float
    quantity: Quantity
    summary: str
    help: str
    frames: Stack
    notes: Sequence[str] = ()


@dataclass
class Evidence:
    ranks: int  # or DataParallel's GPUs
    steps: list[ComparedRecord]
    values: list[EvaluatedRecord]
    caveats: list[CaveatRecord]
    notes: list[str] = field(default_factory=list)  # on differences that are no faults

    def number(self, record: ComparedRecord) -> int:
        """Among the steps of its optimizer, from 1."""
        return sum(each.optimizer == record.optimizer and each.step <= record.step for each in self.steps)


def first_difference(evidence: Evidence) -> Difference | None:
    kinds = (_gradients, _rates, _updates, _buffers, _values)
    return min((each for kind in kinds for each in kind(evidence)), key=lambda each: each.step, default=None)


def finding(difference: Difference, ranks: int, scripts: Scripts) -> Finding:
    site = scripts.site(list(range(ranks)), difference.frames)
    found = RESULT_DIFFERS(difference.summary, difference.help, [site], difference.notes, blamed=[])
    found.quantity = difference.quantity
    return found


def _first(evidence: Evidence, kind: str) -> Iterator[tuple[ComparedRecord, list[Measure]]]:
    """The first step that differs beyond doubt, with the measures that do."""
    sized = [
        (each, measures.largest(getattr(each, kind)), measures.tolerance(each.is_narrow)) for each in evidence.steps
    ]
    beyond = [(each, size > allowed.once) for each, size, allowed in sized if size > allowed.repeated]
    if len(beyond) > max(1, len(sized) // 4) or any(is_large for _, is_large in beyond):
        record = beyond[0][0]
        sizes, allowed = measures.relative(getattr(record, kind)), measures.tolerance(record.is_narrow).repeated
        yield record, [each for each in getattr(record, kind) if sizes[each.name] > allowed]
    elif beyond:
        steps = ", ".join(str(evidence.number(each)) for each, _ in beyond[:MOST_NAMES])
        evidence.notes.append(f"the {kind} differ a little at step {steps} only, as rounding can make them")


def _names(found: Sequence[Measure]) -> str:
    more = f" and {len(found) - MOST_NAMES} more" * (len(found) > MOST_NAMES)
    return ", ".join(f"`{each.name}`" for each in found[:MOST_NAMES]) + more


def _norms(found: Sequence[Measure]) -> str:
    job, baseline, difference = (measures.total(found, each) for each in ("job", "baseline", "difference"))
    return f"their norm is {job:.6g} in the job and {baseline:.6g} in one process, and they are {difference:.3g} apart"


def _gradients(evidence: Evidence) -> Iterator[Difference]:
    for record, found in _first(evidence, "gradients"):
        within, ranks = 10 * measures.tolerance(record.is_narrow).repeated / (1 + 9 * record.is_narrow), evidence.ranks
        whose = "the gradients" if len(found) == len(record.gradients) else f"the gradients of {_names(found)}"
        ratio, notes = measures.factor(found, within), [_norms(found)]
        multiple = measures.multiple(ratio, ranks, within) if ratio else ""
        how = (
            f"are {multiple or f'{ratio:.3g} times'} those of one process"
            if ratio
            else "differ from those of one process"
        )
        help = (
            "look for what each rank computes from its own share alone: a loss divided by its own count of tokens or "
            "labels, a norm over its own shard, or statistics and negatives from its own batch"
        )
        if multiple and ratio and ratio < 1:
            help = (
                f"they are divided by {ranks} once too often: DDP and FSDP average them, so a loss that is divided by "
            )
            help += "a count over all ranks must be multiplied by their number"
        elif multiple:
            help = "they are summed over the ranks: divide them by the number of ranks, or reduce with `ReduceOp.AVG`"
        elif ratio and ratio > 1:
            help = "if they are clipped, take the norm over all shards, as FSDP's own `clip_grad_norm_` does"
        names = [each.name for each in record.gradients]
        if len(found) < len(names) and found[-1].name == names[len(found) - 1]:
            notes.append(f"those from `{names[len(found)]}` on agree, so the difference arises below that layer")
            help = "a collective there may pass no gradient back: use `torch.distributed.nn.functional.all_gather`"
        summary = f"at step {evidence.number(record)}, {whose} {how}"
        yield Difference(record.step, "gradient", summary, help, record.backward_at or record.frames, notes)


def _rates(evidence: Evidence) -> Iterator[Difference]:
    for optimizer in {each.optimizer for each in evidence.steps}:
        steps = [each for each in evidence.steps if each.optimizer == optimizer]
        for group in range(min(len(each.rates) for each in steps)):
            yield from _rates_of(evidence, steps, group)


def _rates_of(evidence: Evidence, steps: list[ComparedRecord], group: int) -> Iterator[Difference]:
    ratio = next((each.rates[group] / each.own_rates[group] for each in steps if each.own_rates[group]), 1)
    scaled = measures.multiple(ratio, evidence.ranks, RATE_NOISE) if ratio > 1 else ""
    noise = RATE_NOISE * max(max(each.rates[group], each.own_rates[group]) for each in steps)

    def parting(scale: float) -> ComparedRecord | None:
        return next((each for each in steps if abs(each.rates[group] - scale * each.own_rates[group]) > noise), None)

    # A warm-up from 0 that runs too fast looks scaled, until it ends.
    is_fast = evidence.ranks > 1 and measures.is_faster(steps, group, evidence.ranks, 1)
    if scaled and not is_fast:
        note = f"the job's learning rate is {scaled} that of one process, which is taken to be on purpose"
        evidence.notes += [note] * (note not in evidence.notes)
    if record := parting(ratio if scaled and not is_fast else 1):
        summary = f"at step {evidence.number(record)}, the learning rate is {record.rates[group]:.6g} in the job and "
        summary += f"{record.own_rates[group]:.6g} in one process"
        notes = [f"the job's schedule runs {evidence.ranks} times too fast"] * is_fast
        help = "make the schedule from the number of optimizer steps that each rank takes"
        if is_fast:
            help = f"it is stepped once for each process, as Accelerate does: make it {evidence.ranks} times as long"
        yield Difference(record.step, "learning-rate", summary, help, record.frames, notes)


def _updates(evidence: Evidence) -> Iterator[Difference]:
    for record, found in _first(evidence, "updates"):
        summary = (
            f"at step {evidence.number(record)}, the optimizer changes {_names(found)} differently from one process"
        )
        help = (
            "the gradients and rates were the same: look at its other settings, and at norms that it takes over a shard"
        )
        yield Difference(record.step, "update", summary, help, record.frames, [_norms(found)])


def _buffers(evidence: Evidence) -> Iterator[Difference]:
    for record, found in _first(evidence, "buffers"):
        buffers = (
            f"{'buffers' if len(found) > 1 else 'buffer'} {_names(found)} {'differ' if len(found) > 1 else 'differs'}"
        )
        summary = f"after step {evidence.number(record)}, the {buffers} from what one process has"
        help = "each rank updates it from its own batch: `all_reduce` the statistics before the update"
        yield Difference(record.step, "buffer", summary, help, record.frames, [_norms(found)])


def _unequal(record: EvaluatedRecord) -> tuple[float, float] | None:
    noise = NARROW_METRIC_NOISE if record.is_narrow else METRIC_NOISE
    pairs = zip(map(float, record.job), map(float, record.baseline), strict=False)
    different = (each for each in pairs if not math.isclose(*each, rel_tol=noise, abs_tol=noise / 100))
    return next((each for each in different if not all(map(math.isnan, each))), None)


def _values(evidence: Evidence) -> Iterator[Difference]:
    unequal = [(record, pair) for record in evidence.values if (pair := _unequal(record))]
    for record, (job, baseline) in [each for each in unequal if each[0].is_approximate][:1]:
        said = f"`{record.name}` is {job:.6g} in the job and {baseline:.6g} in one process"
        evidence.notes.append(f"{said}: it is a mean of the batches' means, which depends on how they are cut")
    exact = [each for each in unequal if not each[0].is_approximate]
    for record, (job, baseline) in sorted(exact, key=lambda each: (each[0].step, not each[0].is_logged))[:1]:
        taken = wording.count(sum(each.optimizer == 0 and each.step < record.step for each in evidence.steps), "step")
        summary = f"after {taken}, `{record.name}` is {job:.6g} in the job and {baseline:.6g} in one process"
        padded = next((int(each.detail) for each in evidence.caveats if each.caveat == "padding"), 0)
        notes = [f"the sampler repeats {wording.count(padded, 'sample')} to give each rank as many"] * bool(padded)
        help = "take it over all ranks' samples: use a metric object, or log it with `sync_dist=True`"
        if padded:
            help = "leave out the repeated samples, or evaluate on one rank; and take the value over all that remain"
        # It comes after that step's own differences, and before the next one's.
        yield Difference(record.step - 0.5, "metric", summary, help, record.frames, notes)
