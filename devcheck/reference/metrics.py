"""torchmetrics' `compute()`, over all ranks, with one sync for all of its states."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum
from torchmetrics.wrappers import Running

from .batches import move
from .collectives import SyncError, all_gather, is_distributed

_BOOKKEEPING = ("_to_sync", "_computed", "_update_count")


def compute(metric: Metric | MetricCollection, group: Any = None) -> Any:
    """The value that one process would get from all ranks' data, taken in rank order. Every rank calls this.

    The state may be on the CPU under NCCL, and a rank may have had no update. Local state stays as it is.
    """
    for collection in metric.modules():
        if isinstance(collection, MetricCollection):
            collection.values(copy_state=False)  # brings the members of its compute groups up to date
    members = {name: each for name, each in metric.named_modules() if isinstance(each, Metric)}
    group = group or next((each.process_group for each in members.values() if each.process_group), None)
    own = {name: (type(each).__name__, each._update_count, _state(each)) for name, each in members.items()}
    with _restoring(list(members.values())):
        if is_distributed(group):
            ranks = all_gather(own, group)
            _require_same_metrics(ranks)
            for name, each in members.items():
                _merge(each, [rank[name][1:] for rank in ranks])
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


def _require_same_metrics(ranks: list[dict[str, Any]]) -> None:
    outlines = [sorted((name, kind, *state) for name, (kind, _, state) in rank.items()) for rank in ranks]
    for rank, outline in enumerate(outlines):
        if outline != outlines[0]:
            first, other = (
                [f"{name}: {kind}" if name else kind for name, kind, *_ in each] for each in (outlines[0], outline)
            )
            raise SyncError(f"the ranks compute different metrics or states: {first} on rank 0, {other} on rank {rank}")


def _merge(metric: Metric, ranks: list[tuple[int, dict[str, Any]]]) -> None:
    """Give the metric the state of all ranks."""
    if isinstance(metric, Running):
        raise SyncError("Running keeps the latest updates, and those of different ranks have no order")
    for name, default in metric._defaults.items():
        local = getattr(metric, name)
        try:
            merged = _merged(metric, name, default, ranks)
        except RuntimeError as error:
            shapes = [tuple(state[name].shape) if isinstance(state[name], Tensor) else "a list" for _, state in ranks]
            why = error if isinstance(error, SyncError) else f"on the ranks it is {shapes}"
            raise SyncError(f"cannot merge the state `{name}` of {type(metric).__name__}: {why}") from None
        vars(metric)[name] = move(merged, local.device) if isinstance(local, Tensor) else merged
    if type(metric).__name__ == "NormalizedRootMeanSquaredError":
        _fold_moments(metric)
    vars(metric)["_update_count"] = sum(count for count, _ in ranks)


def _fold_moments(metric: Any) -> None:
    """Its own merging of stacked states loses all but two ranks."""
    if metric.mean_val.ndim > metric._defaults["mean_val"].ndim:
        total = metric.total.sum(0)
        mean = (metric.total * metric.mean_val).sum(0) / total
        spread = (metric.var_val + metric.total * (metric.mean_val - mean).square()).sum(0)
        extremes = {"min_val": metric.min_val.amin(0), "max_val": metric.max_val.amax(0)}
        vars(metric).update(
            extremes, total=total, mean_val=mean, var_val=spread, target_squared=metric.target_squared.sum(0)
        )


def _merged(metric: Metric, name: str, default: Any, ranks: list[tuple[int, dict[str, Any]]]) -> Any:
    reduction, states = metric._reductions[name], [state[name] for _, state in ranks]
    if isinstance(default, list) or any(isinstance(state, list) for state in states):
        return _merged_lists(reduction, [state if isinstance(state, list) else [state] for state in states])
    states = [state.to(states[0].device) for state in states]
    default = default.to(states[0].device)
    # A rank that has seen nothing adds nothing, whatever placeholder it holds.
    fed = [
        (count, state) for (count, _), state in zip(ranks, states, strict=True) if count or not _same(state, default)
    ]
    states = [state for _, state in fed] or states[:1]
    if len(states) == 1:
        return states[0]
    if reduction is dim_zero_sum:
        total = functools.reduce(torch.add, states)
        return total - (len(states) - 1) * default if default.any() else total
    if reduction in (dim_zero_max, dim_zero_min):
        return functools.reduce(torch.maximum if reduction is dim_zero_max else torch.minimum, states)
    if reduction is dim_zero_cat:
        return dim_zero_cat([state for state in states if state.numel()] or states[:1])
    if reduction is dim_zero_mean:
        if all(_same(state, states[0]) for state in states):
            return states[0]
        if len({count for count, _ in fed}) > 1:
            raise SyncError("it is a plain mean, and the ranks had unequal numbers of updates; keep a sum and a count")
    if reduction is not None:
        return reduction(torch.stack(states))
    if not type(metric).compute.__module__.startswith("torchmetrics."):  # its own know what to do with a stack
        raise SyncError("it has no `dist_reduce_fx`, so its value may depend on the order of updates; give it one")
    return torch.stack(states)


def _merged_lists(reduction: Any, lists: list[list[Any]]) -> list[Any]:
    entries = list(itertools.chain(*lists))
    if reduction is dim_zero_cat:  # `torch.cat` lets an empty entry widen the dtype of all
        return [entry for entry in entries if not isinstance(entry, Tensor) or entry.numel()] or entries
    return entries


def _same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)
