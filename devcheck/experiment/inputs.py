"""Evidence that both runs train on the same samples: the values that reach the model's first layer.

It does not depend on their order or on padding, and the ranks' parts of it add up.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..agent.patching import wrap
from . import draws, exchange, weights
from .exchange import progress

MOST_VALUES = 256
MOST_UNMATCHED = 0.1  # of them: a vectorised function may round a tensor's last elements in another way
_NARROW = (torch.float16, torch.bfloat16)

Counts = dict[int, int]  # how often each of the values with the lowest hashes occurs


class _Thread(threading.local):
    depth = 0
    backwards = -1  # at its last look at a first layer


_thread = _Thread()
_counts: collections.Counter[int] = collections.Counter()
_adding = threading.Lock()
is_narrow: list[bool] = []  # something computes in half precision


def _call(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if progress.is_over or progress.loading:
        return original(module, *args, **kwargs)
    is_replica = getattr(module, "_is_replica", False)  # of DataParallel, on a thread of its own
    if not _thread.depth and not is_replica and torch._C._current_graph_task_id() == -1:
        with torch.no_grad():
            weights.share_initial(module)
    if torch.is_grad_enabled() and not module._modules and torch._C._current_graph_task_id() == -1:
        _look_at_layer(module, args)
    if getattr(module, "_comm_hooks", None):  # which may compress the gradients
        is_narrow[:] = [True]
    _thread.depth += 1
    try:
        return original(module, *args, **kwargs)
    finally:
        _thread.depth -= 1


def _look_at_layer(module: Any, args: tuple) -> None:
    weight, given = getattr(module, "weight", None), args[0] if args else None
    if not isinstance(weight, torch.Tensor) and not module._parameters:
        return
    draws.is_training[:] = [True]
    if torch._C._is_any_autocast_enabled() or getattr(weight, "dtype", None) in _NARROW or _uses_tf32(weight):
        is_narrow[:] = [True]
    if _thread.backwards != progress.backwards and isinstance(given, torch.Tensor):
        _thread.backwards = progress.backwards
        local = given.to_local() if hasattr(given, "to_local") else given
        if local.layout is torch.strided and not local.is_nested and not local.is_complex():
            _count(local.detach())


def _uses_tf32(weight: Any) -> bool:
    """Convolutions do by default."""
    is_on_gpu = isinstance(weight, torch.Tensor) and weight.is_cuda and not exchange.IS_VIRTUAL
    return is_on_gpu and (weight.dim() > 2 or torch.get_float32_matmul_precision() != "highest")


def _count(tensor: Any) -> None:
    hashes = (tensor.float().contiguous().view(torch.int32).long() * 2654435761 >> 7) & 0xFFFFFFFF
    values, counts = hashes.unique(return_counts=True)
    with _adding:
        _counts.update(dict(zip(values[:MOST_VALUES].tolist(), counts[:MOST_VALUES].tolist())))


def of_step() -> Counts:
    counts = dict(sorted(_counts.items())[:MOST_VALUES])
    _counts.clear()
    return counts


def are_the_same(by_rank: list[Counts], own: Counts) -> bool:
    distinct = [dict(each) for each in {tuple(each.items()) for each in by_rank}]
    return any(_match(sum(map(collections.Counter, each), collections.Counter()), own) for each in (by_rank, distinct))


def _match(theirs: Counts, own: Counts) -> bool:
    lowest = sorted({*theirs, *own})[:MOST_VALUES]
    unmatched = sum(theirs.get(each) != own.get(each) for each in lowest)
    return unmatched <= 1 + MOST_UNMATCHED * len(lowest)  # the one is the padding


def install() -> None:
    wrap(torch.nn.Module, "_call_impl", _call)
