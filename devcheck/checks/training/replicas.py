"""`replica-divergence`: data-parallel replicas no longer hold the same parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...model.job import Job
from ...model.scripts import Scripts
from ...model.views import WorldView
from ...protocol.training import StepRecord, WeightsRecord
from .. import wording
from ..findings import Code, Finding
from ..registry import Checked, Stage, check, coverage
from .decisions import Decisions
from .parameters import Parameters, Parting, Steps, after, before, differing, gradients

REPLICA_DIVERGENCE = Code("replica-divergence", "warning")

_UNSYNCED = "its last backward ran under `no_sync()`, so its gradients are not averaged"
_IN_PLACE = (
    "it is changed in place outside the optimizer, differently on each rank",
    "`all_reduce` the values that the change is made from, or broadcast the parameter after it",
)
_FROM_THE_START = (
    "it is initialised, loaded or changed in place differently on each rank",
    "do that alike on every rank, or broadcast the parameter from rank 0 after it",
)


@check(Stage.WRONG_MODEL)
def diverging_replicas(view: WorldView) -> Iterator[Finding]:
    has_unread = any(each.trace.has_unread for each in view.processes) if view.models else False
    # Then the learning rates differ too, and `unsynced-metric` says why.
    splits_schedule = any(model.comparison(Decisions).splits_schedule for _, model in view.models)
    for model in (model for _, model in view.models if not model.is_exempt):
        parameters = model.comparison(Parameters)
        for steps in parameters.optimizers.values():
            if steps.onset and steps.lasts:
                is_deliberate = (steps.are_averaged or has_unread) and differing(steps.onset, gradients)
                if not is_deliberate and not (splits_schedule and _rates(steps.onset)):
                    yield _at_onset(steps, steps.onset, view.scripts)
            elif steps.late and not steps.are_averaged and not splits_schedule:
                yield _late(steps, steps.late, view.scripts)
        if len(parameters.apart) > 1 and not parameters.optimizers:
            yield _unstepped(parameters.apart[0], model.ranks_ahead(StepRecord), view.scripts)


@coverage
def count_replicas(job: Job, checked: Checked) -> None:
    reasons = {"steps, replicas and batches, as no model was seen to be data-parallel": not job.models}
    for group in (group for world in job.worlds for group in world.groups.values()):
        for model in group.models.values():
            parameters = model.comparison(Parameters)
            checked.replicas += len(group.members) * parameters.is_compared
            checked.steps += parameters.steps
            if model.is_sharded:
                reasons["the replicas of a sharded model"] = True
            elif not parameters.is_compared:
                reasons["the replicas of a model that was not seen to train"] = True
            elif any(each.are_averaged for each in parameters.optimizers.values()):
                reasons["replicas that differ on purpose, as they were seen to come together"] = True
    checked.omitted += [reason for reason, holds in reasons.items() if holds]


def _rates(by_rank: dict[int, StepRecord]) -> str:
    rates = {rank: "/".join(f"{rate:.6g}" for rate in sample.rates) for rank, sample in by_rank.items()}
    return wording.by_rank(rates) if len(set(rates.values())) > 1 else ""


def _at_onset(steps: Steps, by_rank: dict[int, StepRecord], scripts: Scripts) -> Finding:
    first = next(iter(by_rank.values()))
    already = differing(by_rank, before)
    names = already or differing(by_rank, after)
    follows_directly = first.count == (-1 if steps.last_equal is None else steps.last_equal) + 1
    cause, help = _cause(by_rank, names[0], outside_step=bool(already) and follows_directly)
    when = f"{'before' if already else 'at'} optimizer step {first.count + 1}"
    notes = [f"{wording.count(len(names), 'parameter')} of {len(first.names)} differed then"]
    if not follows_directly and already and steps.last_equal is not None:
        notes.append(f"steps are sampled: the replicas still agreed after step {steps.last_equal + 1}")
    blamed = _odd_ones(by_rank, names[0], before if already else after)
    summary = f"the replicas of `{names[0]}` drift apart {when}: {cause}"
    sites = [scripts.site(list(by_rank), first.frames)]
    if unsynced := {
        rank: each.unsynced_at for rank, each in by_rank.items() if each.unsynced_at and cause == _UNSYNCED
    }:
        sites.insert(0, scripts.site(list(unsynced), unsynced[min(unsynced)], "the last forward before the step"))
    return REPLICA_DIVERGENCE(summary, help, sites, notes, blamed=blamed)


def _late(steps: Steps, parting: Parting, scripts: Scripts) -> Finding:
    summary = f"the replicas of `{parting.name}` differ after optimizer step {parting.step + 1}"
    notes = [f"steps are sampled: the replicas still agreed after step {(steps.last_equal or 0) + 1}"]
    help = "look at what differs by rank between those steps: a learning rate, a gradient, or a change in place"
    site = scripts.site(list(parting.digests), parting.frames)
    return REPLICA_DIVERGENCE(summary, help, [site], notes, blamed=wording.minority(parting.digests))


def _unstepped(by_rank: dict[int, WeightsRecord], stepping: list[int], scripts: Scripts) -> Finding:
    """The replicas differ, and there is no optimizer step that every rank has made."""
    cause, help = _IN_PLACE
    if stepping:
        cause, help = f"only {wording.do(stepping, 'step')} the optimizer", "call `optimizer.step()` on every rank"
    summary = f"the replicas of `{differing(by_rank, before)[0]}` drift apart in the first steps: {cause}"
    site = scripts.site(list(by_rank), next(iter(by_rank.values())).frames)
    return REPLICA_DIVERGENCE(summary, help, [site], blamed=_odd_ones(by_rank, differing(by_rank, before)[0], before))


def _odd_ones(by_rank: Mapping[int, WeightsRecord], name: str, of: Callable[[Any], Sequence[int]]) -> list[int]:
    digests = {rank: of(each)[each.names.index(name)] for rank, each in by_rank.items() if name in each.names}
    return wording.minority(digests)


def _cause(by_rank: dict[int, StepRecord], name: str, outside_step: bool) -> tuple[str, str]:
    is_unreduced = any(name == sample.names[at] for sample in by_rank.values() for at in sample.unreduced)
    if outside_step and not (is_unreduced and name in differing(by_rank, gradients)):
        return _IN_PLACE if next(iter(by_rank.values())).count else _FROM_THE_START
    if name in differing(by_rank, gradients):
        if not all(sample.wrapped for sample in by_rank.values()):
            help = "call the wrapped model, not `.module` or the unwrapped one; compute a custom loss in `forward`"
            return "forward bypassed the DDP wrapper, so its gradients are not averaged", help
        if not all(sample.synced for sample in by_rank.values()):
            help = "run the last forward and backward before each optimizer step outside `no_sync()`"
            return _UNSYNCED, help
        if is_unreduced:
            help = "wrap the model in DDP again after unfreezing or adding parameters"
            return "it was unfrozen or added after wrapping, so DDP does not average its gradient", help
        fewest = min(sample.forwards for sample in by_rank.values())
        if late := [rank for rank, sample in by_rank.items() if sample.forwards > fewest]:
            help = "skip a step on every rank or on none: share the decision with an `all_reduce` first"
            return f"{wording.ranks(late)} skipped a step that another rank made", help
        if any(sample.hooked for sample in by_rank.values()):
            help = "make the hook return the reduced bucket, or average the parameters from time to time"
            return "its gradient differs by rank after DDP's communication hook", help
        help = (
            "treat gradients alike on every rank after `backward()`, and compute every loss through the wrapped model"
        )
        return "its gradient differs by rank when the optimizer steps", help
    if rates := _rates(by_rank):
        return (
            f"the learning rates differ, {rates}",
            "give every rank the same learning rate, and step its scheduler on all",
        )
    if name in differing(by_rank, before):
        return _IN_PLACE
    help = "give the optimizer the same settings on every rank, and load its state on all of them"
    return "the optimizer's state or settings differ by rank", help
