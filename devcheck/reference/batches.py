"""Moving, splitting and joining batches of any shape of container."""

import copy
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import trees

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int


class PerSample(list):
    """A list with an entry for each sample, for where that cannot be told from its contents."""


class _Split(NamedTuple):
    devices: Sequence[Device]
    sizes: list[int]
    samples: int | None
    dim: int
    by_list: bool  # the length of a list gave `samples`, and no tensor did


def move(batch: T, device: Device, non_blocking: bool = False) -> T:
    """A copy of `batch` with every tensor on `device`. Gradients flow back through it."""
    node: Any = batch
    if isinstance(node, Tensor | PackedSequence):
        return node.to(device, non_blocking=non_blocking)
    parts = trees.children(node)
    if parts is not None:
        return trees.rebuild(node, {key: move(part, device, non_blocking) for key, part in parts.items()})
    if callable(getattr(node, "to", None)) and not isinstance(node, torch.nn.Module | type):
        duplicate = copy.copy(node)  # its `to` may work in place
        moved = duplicate.to(device)
        return duplicate if moved is None else moved
    return batch


def shard_sizes(samples: int, device_count: int) -> list[int]:
    """How many samples `scatter` gives each device that gets any: the weights for `aggregate`."""
    used = max(1, min(samples, device_count))
    return [samples // used + (at < samples % used) for at in range(used)]


def scatter(batch: T, devices: Sequence[Device], dim: int = 0) -> list[T]:
    """One shard for each device, or for each sample where there are fewer. What is not per sample goes to all."""
    if not devices:
        raise ValueError("scatter needs at least one device")
    samples, by_list = _count(batch, dim)
    sizes = [0] * len(devices) if samples is None else shard_sizes(samples, len(devices))
    return _scatter(batch, _Split(devices[: len(sizes)], sizes, samples, dim, by_list), "batch")


def _scatter(node: Any, how: _Split, path: str) -> list:
    devices, sizes, samples, dim, by_list = how
    length = _length(node, dim)
    if length is not None and length == samples:
        if isinstance(node, np.ndarray):
            return [part.copy() for part in np.split(node, list(itertools.accumulate(sizes))[:-1], dim)]
        return [part.to(device) for part, device in zip(node.split_with_sizes(sizes, dim), devices, strict=True)]
    if isinstance(node, PackedSequence):
        raise ValueError(f"{path} is a PackedSequence, which cannot be split: pack it inside the module")
    if length not in (None, 1):
        raise ValueError(f"{path} has {length} entries along dimension {dim}, and the batch has {samples} samples")
    parts = trees.children(node)
    if parts is None:
        return [move(node, device) for device in devices]
    if _is_per_sample(node, samples, dim, by_list):
        entries = iter(node)
        shards = [dict(enumerate(itertools.islice(entries, size))) for size in sizes]
        return [move(trees.rebuild(node, shard), device) for shard, device in zip(shards, devices, strict=True)]
    split = {key: _scatter(part, how, trees.below(path, key)) for key, part in parts.items()}
    return [trees.rebuild(node, {key: shards[at] for key, shards in split.items()}) for at in range(len(devices))]


def _length(leaf: Any, dim: int) -> int | None:
    return leaf.shape[dim] if isinstance(leaf, Tensor | np.ndarray) and -leaf.ndim <= dim < leaf.ndim else None


def _lengths(node: Any, dim: int) -> set[int | None]:
    return {_length(leaf, dim) for leaf in trees.leaves(node) if isinstance(leaf, Tensor | np.ndarray)}


def _is_per_sample(node: Any, samples: int | None, dim: int, by_list: bool = False) -> bool:
    """`[images, labels]` is structure: each of its tensors holds the whole batch. A list of boxes or names is not."""
    if isinstance(node, PerSample):
        return True
    names = type(node) is tuple and all(isinstance(entry, str) for entry in node)  # as DataLoader collates them
    if not (isinstance(node, list) or names) or len(node) != samples:
        return False
    parts = [entry for entry in node if not (isinstance(entry, list) and len(entry) == samples)]
    lengths = _lengths(parts, dim)
    # Three images of three channels are three samples, where it took a list to tell the size of the batch.
    return not (_lengths(node, dim) and lengths <= {samples}) or (by_list and bool(lengths))


def batch_size(batch: Any, dim: int = 0) -> int | None:
    return _count(batch, dim)[0]


def _count(batch: Any, dim: int) -> tuple[int | None, bool]:
    """By the tensors outside lists; else by tensors in lists, if they agree; else, with True, by the first list."""
    if isinstance(batch, Tensor):
        return _length(batch, dim), False
    lengths: list[int] = []
    lists: list[list] = []
    pending = [batch]
    for node in pending:
        if isinstance(node, PerSample):
            return len(node), False
        if isinstance(node, list):
            lists.append(node)
        elif (parts := trees.children(node)) is not None:
            pending += parts.values()
        elif (length := _length(node, dim)) is not None:
            lengths.append(length)
    if lengths:
        return next((length for length in lengths if length != 1), 1), False
    within = _lengths(lists, dim) - {None}
    if len(within) == 1:
        return within.pop(), False
    # The outermost list may be structure around ragged parts, as in `[images, targets]`.
    if isinstance(batch, list) and any(_length(entry, dim) is not None or isinstance(entry, list) for entry in batch):
        ragged_parts = any(isinstance(entry, list) and _lengths(entry, dim) for entry in batch)
        return _count(tuple(batch), dim) if ragged_parts else (len(batch), True)
    return (len(lists[0]) if lists else None), True


def gather(outputs: Sequence[T], device: Device, dim: int = 0, sizes: Sequence[int] | None = None) -> T:
    """Join the replicas' outputs on `device`, wherever each is. Scalars become a vector, an entry for each replica.

    `sizes` are the shards' sample counts. They tell per-sample lists apart where the outputs themselves do not.
    """
    if not outputs:
        raise ValueError("gather needs at least one output")
    counts = [None] * len(outputs) if isinstance(outputs[0], Tensor) else [batch_size(each, dim) for each in outputs]
    return _gather(list(outputs), device, dim, list(sizes or counts), "output")


def _gather(nodes: list[Any], device: Device, dim: int, sizes: list[Any], path: str) -> Any:
    first = nodes[0]
    if any(isinstance(node, Tensor) for node in nodes):
        return _join_tensors(nodes, device, dim, path)
    all_parts = [parts for node in nodes if (parts := trees.children(node)) is not None]
    if not all_parts:
        return _join_values(nodes, device, dim)
    if len(all_parts) < len(nodes):
        raise ValueError(f"{path} differs in kind between replicas: {[type(node).__name__ for node in nodes]}")
    ragged = isinstance(first, list) and len({len(node) for node in nodes}) > 1
    if ragged or _are_per_sample(nodes, sizes, dim):
        return move(trees.rebuild(first, dict(enumerate(itertools.chain(*nodes)))), device)
    if any(parts.keys() != all_parts[0].keys() for parts in all_parts):
        raise ValueError(f"{path} has different entries on different replicas: {[list(parts) for parts in all_parts]}")
    joined = {
        key: _gather([each[key] for each in all_parts], device, dim, sizes, trees.below(path, key))
        for key in all_parts[0]
    }
    return trees.rebuild(first, joined)


def _are_per_sample(nodes: list[Any], sizes: list[Any], dim: int) -> bool:
    fitting = all(trees.is_sequence(node) and len(node) == size for node, size in zip(nodes, sizes, strict=True))
    return fitting and any(_is_per_sample(node, len(node), dim) for node in nodes)


def _join_tensors(nodes: list[Any], device: Device, dim: int, path: str) -> Tensor:
    try:
        moved = [(node if isinstance(node, Tensor) else torch.as_tensor(node)).to(device) for node in nodes]
        return torch.cat(moved, dim) if moved[0].ndim else torch.stack(moved)
    except (RuntimeError, TypeError) as error:
        shapes = [tuple(node.shape) if hasattr(node, "shape") else type(node).__name__ for node in nodes]
        raise ValueError(f"cannot join {path}, which is {shapes} on the replicas: {error}") from error


def _join_values(nodes: list[Any], device: Device, dim: int) -> Any:
    first = nodes[0]
    if isinstance(first, np.ndarray | np.generic):
        return np.concatenate(nodes, dim) if first.ndim else np.stack(nodes)
    if all(isinstance(node, numbers.Real) and not isinstance(node, bool) for node in nodes):
        exact = torch.float64 if any(isinstance(node, float) for node in nodes) else None
        return torch.tensor(nodes, dtype=exact, device=device)
    return first if all(node is first or node == first for node in nodes) else nodes
