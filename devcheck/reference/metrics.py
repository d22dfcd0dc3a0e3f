"""torchmetrics' `compute()`, over all ranks, with one sync for all of its states."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers import Running

from . import outside_state
from .batches import move
from .collectives import SyncError, all_gather, is_distributed
from .reductions import narrowed, reduce_values

_BOOKKEEPING = ("_to_sync", "_computed", "_update_count")


class _Share(NamedTuple):
    """What one rank holds of a metric."""

    kind: str
    updates: int
    state: dict[str, Any]
    outside: dict[str, str]
    weight: Any


def compute(metric: Metric | MetricCollection, group: Any = None, *, weight: float | None = None) -> Any:
    """The value that one process would get from all ranks' data, taken in rank order. Every rank calls this.

    The state may be on the CPU under NCCL, and a rank may have had no update. Local state stays as it is.
    `weight` is what this rank's `mean` states are a mean over: its number of samples, or of updates.
    """
    for collection in metric.modules():
        if isinstance(collection, MetricCollection):
            collection.values(copy_state=False)  # brings the members of its compute groups up to date
    members = {name: each for name, each in metric.named_modules() if isinstance(each, Metric)}
    group = group or next((each.process_group for each in members.values() if each.process_group), None)
    with _restoring(list(members.values())):
        if is_distributed(group):
            own = {
                name: (type(each).__name__, each._update_count, _state(each), outside_state.fingerprints(each))
                for name, each in members.items()
            }
            ranks = [
                {name: _Share._make((*share, theirs)) for name, share in shares.items()}
                for shares, theirs in all_gather((own, weight), group)
            ]
            _require_same_metrics(ranks)
            for name, each in members.items():
                _merge(each, [rank[name] for rank in ranks])
        return metric.compute()


def _state(metric: Metric) -> dict[str, Any]:
    # Inside `sync_context` the attributes hold every rank's data already.
    return (
        dict(metric._cache or {}) if metric._is_synced else {name: getattr(metric, name) for name in metric._defaults}
    )


@contextlib.contextmanager
def _restoring(metrics: list[Metric]) -> Iterator[None]:
    saved = [{name: getattr(each, name) for name in (*each._defaults, *_BOOKKEEPING)} for each in metrics]
    try:
        for each in metrics:
            vars(each).update(_to_sync=False, _computed=None)
        yield
    finally:
        for each, attributes in zip(metrics, saved, strict=True):
            vars(each).update(attributes)


def _require_same_metrics(ranks: list[dict[str, _Share]]) -> None:
    outlines = [sorted((name, share.kind, *share.state) for name, share in rank.items()) for rank in ranks]
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            first, other = (
                [f"{name}: {kind}" if name else kind for name, kind, *_ in each] for each in (outlines[0], outline)
            )
            raise SyncError(f"the ranks compute different metrics or states: {first} on rank 0, {other} on rank {rank}")


def _merge(metric: Metric, ranks: list[_Share]) -> None:
    """Give the metric the state of all ranks."""
    if isinstance(metric, Running):
        raise SyncError("Running keeps the latest updates, and those of different ranks have no order")
    _require_no_outside_state(ranks)
    for name, default in metric._defaults.items():
        local = getattr(metric, name)
        try:
            merged = _merged(metric, name, default, ranks)
        except RuntimeError as error:
            states = [rank.state[name] for rank in ranks]
            shapes = [tuple(state.shape) if isinstance(state, Tensor) else "a list" for state in states]
            why = error if isinstance(error, SyncError) else f"on the ranks it is {shapes}"
            raise SyncError(f"cannot merge the state `{name}` of {type(metric).__name__}: {why}") from None
        vars(metric)[name] = move(merged, local.device) if isinstance(local, Tensor) else merged
    if type(metric).__name__ == "NormalizedRootMeanSquaredError":
        _fold_moments(metric)
    vars(metric)["_update_count"] = sum(rank.updates for rank in ranks)


def _require_no_outside_state(ranks: list[_Share]) -> None:
    for name in sorted({name for rank in ranks for name in rank.outside}):
        found = [rank.outside.get(name) for rank in ranks]
        if len(set(found)) > 1 or outside_state.ACCUMULATED in found:
            raise SyncError(
                f"`{name}` of {ranks[0].kind} carries each rank's own data from `update` to `compute`, "
                "and is not synced: declare it with `add_state`"
            )


def _fold_moments(metric: Any) -> None:
    """Merge the stacked states of NormalizedRootMeanSquaredError, whose own merging loses all but two ranks."""
    if metric.mean_val.ndim > metric._defaults["mean_val"].ndim:
        total = metric.total.sum(0)
        mean = (metric.total * metric.mean_val).sum(0) / total
        spread = (metric.var_val + metric.total * (metric.mean_val - mean).square()).sum(0)
        extremes = {"min_val": metric.min_val.amin(0), "max_val": metric.max_val.amax(0)}
        vars(metric).update(
            extremes, total=total, mean_val=mean, var_val=spread, target_squared=metric.target_squared.sum(0)
        )


def _merged(metric: Metric, name: str, default: Any, ranks: list[_Share]) -> Any:
    reduction, states = metric._reductions[name], [rank.state[name] for rank in ranks]
    if isinstance(default, list) or any(isinstance(state, list) for state in states):
        return _merged_lists(reduction, [state if isinstance(state, list) else [state] for state in states])
    states = [state.to(states[0].device) for state in states]
    default = default.to(states[0].device)
    # A rank that has seen nothing adds nothing, whatever placeholder it holds.
    fed = [
        (rank, state) for rank, state in zip(ranks, states, strict=True) if rank.updates or not _same(state, default)
    ]
    states = [state for _, state in fed] or states[:1]
    if len(states) == 1:
        return states[0]
    if reduction is dim_zero_sum:
        return _summed(states, default)
    if reduction in (dim_zero_max, dim_zero_min):
        return functools.reduce(torch.maximum if reduction is dim_zero_max else torch.minimum, states)
    if reduction is dim_zero_cat:
        return dim_zero_cat([state for state in states if state.numel()] or states[:1])
    if reduction is dim_zero_mean or (reduction is not None and _is_a_mean(reduction, states[0])):
        return _averaged(states, [rank.weight for rank, _ in fed])
    if reduction is not None:
        return reduction(torch.stack(states))
    if not type(metric).compute.__module__.startswith("torchmetrics."):  # torchmetrics' own merge a stack
        raise SyncError("it has no `dist_reduce_fx`, so its value may depend on the order of updates; give it one")
    return torch.stack(states)


def _summed(states: list[Tensor], default: Tensor) -> Tensor:
    """Every rank started from the default, and one process would count it once."""
    dtype = functools.reduce(torch.promote_types, [state.dtype for state in states])
    is_small = dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16)
    if is_small:
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        states, default = [state.to(wide) for state in states], default.to(wide)
    total = functools.reduce(torch.add, states)
    if dtype is not torch.bool and default.any():
        total = total - (len(states) - 1) * default
    return narrowed(total, dtype) if is_small else total


def _is_a_mean(reduction: Any, state: Tensor) -> bool:
    """Whether a function of the user's, such as `lambda states: states.mean(0)`, does what "mean" does."""
    try:
        probe = torch.stack([torch.full_like(state, value, dtype=torch.float64) for value in (1, 2, 9)])
        return bool(state.numel() and (reduction(probe) == 4).all())
    except Exception:  # it needs real states, which a mean does not
        return False


def _averaged(states: list[Tensor], weights: list[Any]) -> Tensor:
    if all(_same(state, states[0]) for state in states):
        return states[0]
    if any(weight is None for weight in weights):
        raise SyncError(
            "it is a plain mean, which may be over samples or over updates; on every rank, say how many with "
            "`compute(metric, weight=...)`, or keep a sum and a count"
        )
    try:
        shares = [float(weight) for weight in weights]
        if not any(shares) or not all(0 <= share < math.inf for share in shares):
            raise ValueError(f"the weights are {shares}, and must be finite, not negative and not all 0")
        counted = [state for state, share in zip(states, shares, strict=True) if share]
        return reduce_values(counted, [share for share in shares if share], "mean", "it")
    except (TypeError, ValueError) as error:
        raise SyncError(str(error)) from None


def _merged_lists(reduction: Any, lists: list[list[Any]]) -> list[Any]:
    entries = list(itertools.chain(*lists))
    if reduction is dim_zero_cat:  # `torch.cat` lets an empty entry widen the dtype of all
        return [entry for entry in entries if not isinstance(entry, Tensor) or entry.numel()] or entries
    return entries


def _same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)
