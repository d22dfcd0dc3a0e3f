"""`unsynced-metric`, `replica-divergence` and `duplicate-data`: the job succeeds, with a wrong model."""

from . import wording
from .findings import Finding, finding
from .job import World
from .records import DecisionRecord, StepRecord
from .samples import Batches, Decisions, Steps, differing
from .source import Sources

CONVINCING_BATCHES = 3
MOST_VALUES = 4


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
        if isinstance(series, Steps) and series.onset and series.lasts and not series.healed and not exempt:
            if not (schedule_split and _rates(series.onset)):
                findings.append(_replica_divergence(series, series.onset, sources))
        elif isinstance(series, Batches) and series.rows >= (2 if final else CONVINCING_BATCHES):
            findings += _duplicate_data(series, sources)
    return findings


def _by_rank(values: dict[int, str]) -> str:
    folded = sorted(wording.fold(values, str))
    listed = [f"{value} on {wording.ranks(ranks)}" for ranks, value in folded[:MOST_VALUES]]
    return ", ".join(listed) + (", …" if len(folded) > MOST_VALUES else "")


def _unsynced_metric(splits: list[dict[int, DecisionRecord]], sources: Sources) -> Finding:
    row = splits[0]
    first = next(iter(row.values()))
    drives = " and ".join(dict.fromkeys(next(iter(split.values())).drives for split in splits))
    values = _by_rank({rank: f"{float(sample.value):.6g}" for rank, sample in row.items()})
    what = f"`{first.key}`" if first.key else "the value passed to `ReduceLROnPlateau.step()`"
    help = "log it with `sync_dist=True`" if first.key else "average it over the ranks first, with `all_reduce`"
    site = sources.site(list(row), first.logged_at or first.frames)
    return finding("unsynced-metric", f"{what} drives {drives}, and differs by rank: {values}", help, [site])


def _rates(row: dict[int, StepRecord]) -> str:
    rates = {rank: "/".join(f"{rate:.6g}" for rate in sample.rates) for rank, sample in row.items()}
    return _by_rank(rates) if len(set(rates.values())) > 1 else ""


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
    summary = f"the replicas of `{names[0]}` drift apart {when}: {cause}"
    return finding("replica-divergence", summary, help, [sources.site(list(row), first.frames)], notes)


def _cause(row: dict[int, StepRecord], name: str, outside_step: bool) -> tuple[str, str]:
    in_place = (
        "it is changed in place outside the optimizer, differently on each rank",
        "`all_reduce` the values that the change is made from, or broadcast the parameter after it",
    )
    if outside_step:
        return in_place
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
        return in_place
    help = "give the optimizer the same settings on every rank, and load its state on all of them"
    return "the optimizer's state or settings differ by rank", help


def _duplicate_data(series: Batches, sources: Sources) -> list[Finding]:
    twins = next((ranks for ranks in series.twins or [] if ranks[0] in series.varied), None)
    if twins is None:
        return []
    help = "give each rank its own share: pass the DataLoader a `DistributedSampler`, or shard or seed the data by rank"
    site = sources.site(twins, series.first[twins[0]].frames)
    notes = ["their inputs were identical at every step that was sampled, so the extra ranks add nothing"]
    return [finding("duplicate-data", f"{wording.ranks(twins)} train on the same batches", help, [site], notes)]
