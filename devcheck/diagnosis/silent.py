"""`unsynced-metric`, `replica-divergence` and `duplicate-data`: the job succeeds, with a wrong model."""

from collections.abc import Mapping

from . import wording
from .findings import Finding, finding
from .records import DecisionRecord, StepRecord, WeightsRecord
from .samples import Batches, Decisions, Parting, Series, Steps, Weights, differing
from .source import Sources
from .world import World

CONVINCING_BATCHES = 3

_IN_PLACE = (
    "it is changed in place outside the optimizer, differently on each rank",
    "`all_reduce` the values that the change is made from, or broadcast the parameter after it",
)
_FROM_THE_START = (
    "it is initialised, loaded or changed in place differently on each rank",
    "do that alike on every rank, or broadcast the parameter from rank 0 after it",
)


def silent_findings(world: World, sources: Sources, final: bool) -> list[Finding]:
    splits = [series.split for series in world.series.values() if isinstance(series, Decisions) and series.split]
    by_key: dict[object, list[dict[int, DecisionRecord]]] = {}
    for split in splits:
        first = next(iter(split.values()))
        by_key.setdefault(first.key or first.frames[:1], []).append(split)
    findings = [_unsynced_metric(same, sources) for same in by_key.values()]
    schedule_split = any("schedule" in next(iter(split.values())).drives for split in splits)
    for (group, name), series in world.series.items():
        exempt = (group, int(name.split()[0])) in world.exempt
        if isinstance(series, Steps) and series.onset and series.lasts and not exempt:
            may_be_averaged = series.are_averaged or any(each.has_unread for each in world.ranks.values())
            is_deliberate = may_be_averaged and differing(series.onset, "gradients")
            if not is_deliberate and not (schedule_split and _rates(series.onset)):
                findings.append(_replica_divergence(series, series.onset, sources))
        elif isinstance(series, Steps) and series.late and not series.are_averaged and not schedule_split:
            findings.append(_late_divergence(series, series.late, sources))
        elif isinstance(series, Weights) and len(series.apart) > 1 and not exempt:
            model = f"{name.split()[0]} optimizer"
            steps = [each for key, each in world.series.items() if key[0] is group and key[1].startswith(model)]
            if not any(each.rows for each in steps):
                findings.append(_unstepped(series, steps, sources))
    return findings + _duplicate_data(world, sources, final)


def _unsynced_metric(splits: list[dict[int, DecisionRecord]], sources: Sources) -> Finding:
    row = splits[0]
    first = next(iter(row.values()))
    drives = " and ".join(dict.fromkeys(next(iter(split.values())).drives for split in splits))
    values = wording.by_rank({rank: f"{float(sample.value):.6g}" for rank, sample in row.items()})
    what = f"`{first.key}`" if first.key else "the value passed to `ReduceLROnPlateau.step()`"
    help = "log it with `sync_dist=True`" if first.key else "average it over the ranks first, with `all_reduce`"
    site = sources.site(list(row), first.logged_at or first.frames)
    blamed = wording.minority({rank: f"{float(sample.value):.4g}" for rank, sample in row.items()})
    return finding(
        "unsynced-metric", f"{what} drives {drives}, and differs by rank: {values}", help, [site], blamed=blamed
    )


def _rates(row: dict[int, StepRecord]) -> str:
    rates = {rank: "/".join(f"{rate:.6g}" for rate in sample.rates) for rank, sample in row.items()}
    return wording.by_rank(rates) if len(set(rates.values())) > 1 else ""


def _replica_divergence(series: Steps, row: dict[int, StepRecord], sources: Sources) -> Finding:
    first = next(iter(row.values()))
    already = differing(row, "before")
    names = already or differing(row, "after")
    follows_directly = first.count == (-1 if series.last_equal is None else series.last_equal) + 1
    cause, help = _cause(row, names[0], outside_step=bool(already) and follows_directly)
    when = f"{'before' if already else 'at'} optimizer step {first.count + 1}"
    notes = [f"{wording.count(len(names), 'parameter')} of {len(first.names)} differed then"]
    if not follows_directly and already and series.last_equal is not None:
        notes.append(f"steps are sampled: the replicas still agreed after step {series.last_equal + 1}")
    blamed = _odd_ones(row, names[0], "before" if already else "after")
    summary = f"the replicas of `{names[0]}` drift apart {when}: {cause}"
    return finding("replica-divergence", summary, help, [sources.site(list(row), first.frames)], notes, blamed=blamed)


def _late_divergence(series: Steps, parting: Parting, sources: Sources) -> Finding:
    summary = f"the replicas of `{parting.name}` differ after optimizer step {parting.step + 1}"
    notes = [f"steps are sampled: the replicas still agreed after step {(series.last_equal or 0) + 1}"]
    help = "look at what differs by rank between those steps: a learning rate, a gradient, or a change in place"
    site = sources.site(list(parting.digests), parting.frames)
    return finding("replica-divergence", summary, help, [site], notes, blamed=wording.minority(parting.digests))


def _unstepped(series: Weights, steps: list[Series], sources: Sources) -> Finding:
    """The replicas differ, and there is no optimizer step that every rank has made."""
    row = series.apart[0]
    cause, help = _IN_PLACE
    if stepping := sorted({rank for each in steps for rank in each.ranks_ahead}):
        cause, help = f"only {wording.do(stepping, 'step')} the optimizer", "call `optimizer.step()` on every rank"
    summary = f"the replicas of `{differing(row, 'before')[0]}` drift apart in the first steps: {cause}"
    site = sources.site(list(row), next(iter(row.values())).frames)
    return finding(
        "replica-divergence", summary, help, [site], blamed=_odd_ones(row, differing(row, "before")[0], "before")
    )


def _odd_ones(row: Mapping[int, WeightsRecord], name: str, aspect: str) -> list[int]:
    digests = {rank: getattr(each, aspect)[each.names.index(name)] for rank, each in row.items() if name in each.names}
    return wording.minority(digests)


def _cause(row: dict[int, StepRecord], name: str, outside_step: bool) -> tuple[str, str]:
    if outside_step:
        return _IN_PLACE if next(iter(row.values())).count else _FROM_THE_START
    if name in differing(row, "gradients"):
        if not all(sample.wrapped for sample in row.values()):
            help = "call the wrapped model, not `.module` or the unwrapped one; compute a custom loss in `forward`"
            return "forward bypassed the DDP wrapper, so its gradients are not averaged", help
        if not all(sample.synced for sample in row.values()):
            help = "run the last forward and backward before each optimizer step outside `no_sync()`"
            return "its last backward ran under `no_sync()`, so its gradients are not averaged", help
        if any(name == sample.names[at] for sample in row.values() for at in sample.unreduced):
            help = "wrap the model in DDP again after unfreezing or adding parameters"
            return "it was unfrozen or added after wrapping, so DDP does not average its gradient", help
        fewest = min(sample.forwards for sample in row.values())
        if late := [rank for rank, sample in row.items() if sample.forwards > fewest]:
            help = "skip a step on every rank or on none: share the decision with an `all_reduce` first"
            return f"{wording.ranks(late)} skipped a step that another rank made", help
        help = (
            "treat gradients alike on every rank after `backward()`, and compute every loss through the wrapped model"
        )
        return "its gradient differs by rank when the optimizer steps", help
    if rates := _rates(row):
        return (
            f"the learning rates differ, {rates}",
            "give every rank the same learning rate, and step its scheduler on all",
        )
    if name in differing(row, "before"):
        return _IN_PLACE
    help = "give the optimizer the same settings on every rank, and load its state on all of them"
    return "the optimizer's state or settings differ by rank", help


def _duplicate_data(world: World, sources: Sources, final: bool) -> list[Finding]:
    # Sequence-parallel ranks are given one batch, split it inside the model, and trade its parts.
    teams = [set(group.members) for group in world.groups.values() if group.trades]
    alike = {
        tuple(ranks): series.first[ranks[0]].frames
        for series in reversed(world.series.values())
        if isinstance(series, Batches) and series.rows >= (2 if final else CONVINCING_BATCHES)
        for ranks in series.twins or []
        if ranks[0] in series.varied and not any(team.issuperset(ranks) for team in teams)
    }
    if not alike:
        return []
    twins, *others = sorted(alike)
    summary = f"{wording.ranks(twins)} train on the same batches"
    if others:
        summary += f", and so do {wording.ranks(others[0])}" + ", among others" * (len(others) > 1)
    help = "give each rank its own share: use a `DistributedSampler`, or shard or seed an iterable dataset by rank"
    notes = ["their inputs were identical at every step that was sampled, so the extra ranks add nothing"]
    every_twin = {rank for ranks in alike for rank in ranks}
    blamed = every_twin if len(every_twin) < len(world.ranks) else set()
    return [finding("duplicate-data", summary, help, [sources.site(list(twins), alike[twins])], notes, blamed=blamed)]
