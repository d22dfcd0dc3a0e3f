"""One value from those of replicas, steps or ranks."""

import math
from collections.abc import Iterable
from typing import Any

from .collectives import SyncError, all_gather, placed_like
from .combining import combine
from .reductions import Operation, reduce_values, require_known


def aggregate(
    values: Iterable[Any],
    weights: Iterable[Any] | None = None,
    op: Operation = "mean",
    *,
    across_ranks: bool = False,
    group: Any = None,
) -> Any:
    """What one process would get from all the samples: each value is over `weight` of them.

    Values are tensors on any devices, numbers, or trees of those. A mean is weighted, and a value of weight 0 counts
    for nothing, even a NaN. With `across_ranks` or a `group`, every rank calls this, and any may pass no values.
    """
    own = list(values)
    mine = (op, own, None if weights is None else list(weights))
    if not across_ranks and group is None:
        return _aggregate([mine])
    try:
        return placed_like(_aggregate(all_gather(mine, group)), own[0] if own else None)
    except ValueError as error:
        raise SyncError(f"the ranks' values cannot be aggregated: {error}") from None


def _aggregate(shares: list[tuple[Any, list[Any], list[Any] | None]]) -> Any:
    op = require_known([op for op, _, _ in shares])
    values, weights = [], []
    for _, given, counts in shares:
        if counts is not None and len(counts) != len(given):
            raise ValueError(f"there are {len(given)} values and {len(counts)} weights")
        for value, weight in zip(given, map(float, counts or [1] * len(given)), strict=True):
            if not 0 <= weight < math.inf:
                raise ValueError(f"a weight is {weight}, and must be finite and not negative")
            if weight:
                values.append(value)
                weights.append(weight)
    if not values:
        raise ValueError("there is no value with a weight above 0")
    return combine(
        values, lambda found, who, path: reduce_values(found, [weights[at] for at in who], op, path), "values"
    )
