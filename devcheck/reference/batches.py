"""Moving and splitting batches of any shape of container."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import attributes, readings, trees

T = TypeVar("T")
Device: TypeAlias = torch.device | str | int


class Split(NamedTuple):
    shards: list[Any]
    sizes: list[int] | None  # None where the batch does not tell its size
    per_sample: list[Any]  # the shards' sequences that have an entry for each sample


class _Plan(NamedTuple):
    devices: Sequence[Device]
    sizes: list[int]
    counted: readings.Count
    dim: int
    per_sample: list[Any]


def move(batch: T, device: Device, non_blocking: bool = False) -> T:
    """A copy of `batch` with every tensor on `device`. Gradients flow back through it."""
    node: Any = batch
    if isinstance(node, Tensor | PackedSequence):
        return node.to(device, non_blocking=non_blocking)
    if type(node) is dict:
        return cast(T, {key: move(part, device, non_blocking) for key, part in node.items()})
    parts = trees.children(node)
    if parts is not None:
        made = trees.rebuild(node, {key: move(part, device, non_blocking) for key, part in parts.items()})
        for name, value in attributes.of(node).items():
            attributes.assign(made, {name: _move_attribute(value, device, non_blocking)})
        return made
    if callable(getattr(node, "to", None)) and not isinstance(node, torch.nn.Module | type):
        duplicate = copy.copy(node)  # its `to` may work in place
        moved = duplicate.to(device)
        return duplicate if moved is None else moved
    return batch


def _move_attribute(value: Any, device: Device, non_blocking: bool = False) -> Any:
    # Any other object may refer back to the container.
    is_data = isinstance(value, Tensor) or type(value) in (list, tuple, dict)
    return move(value, device, non_blocking) if is_data else value


def shard_sizes(samples: int, device_count: int) -> list[int]:
    """How many samples `scatter` gives each device that gets any: the weights for `aggregate`."""
    used = max(1, min(samples, device_count))
    return [samples // used + (at < samples % used) for at in range(used)]


def scatter(batch: T, devices: Sequence[Device], dim: int = 0) -> list[T]:
    """One shard for each device, or for each sample where there are fewer. What is not per sample goes to all."""
    return split(batch, devices, dim).shards


def split(batch: Any, devices: Sequence[Device], dim: int) -> Split:
    if not devices:
        raise ValueError("scatter needs at least one device")
    try:
        count = readings.count(batch, dim)
        sizes = [0] * len(devices) if count.samples is None else shard_sizes(count.samples, len(devices))
        plan = _Plan(devices[: len(sizes)], sizes, count, dim, [])
        return Split(_scatter(batch, plan, "batch"), None if count.samples is None else sizes, plan.per_sample)
    except readings.AmbiguousError as error:
        if len(devices) > 1 and 1 not in error.sizes:
            raise
        return Split([move(batch, devices[0])], None, [])  # a single shard is right under either reading


def _scatter(node: Any, plan: _Plan, path: str, in_output: bool = False) -> list:
    devices, sizes, count, dim, per_sample = plan
    length = readings.length(node, dim)
    if length is not None and length == count.samples:
        if isinstance(node, np.ndarray):
            return [part.copy() for part in np.split(node, list(itertools.accumulate(sizes))[:-1], dim)]
        return [part.to(device) for part, device in zip(node.split_with_sizes(sizes, dim), devices, strict=True)]
    if isinstance(node, PackedSequence):
        raise ValueError(f"{path} is a PackedSequence, which cannot be split: pack it inside the module")
    if length not in (None, 1):
        raise ValueError(
            f"{path} has {length} entries along dimension {dim}, and the batch has {count.samples} samples: "
            "wrap a list of samples in `PerSample(...)`, or give a tensor that all shards need a dimension of 1 there"
        )
    parts = trees.children(node)
    if parts is None:
        return [move(node, device) for device in devices]
    derived = attributes.derived([node], path)
    if readings.is_per_sample(node, count, dim, path, in_output):
        entries = iter(node)
        shards = [
            trees.rebuild(node, {at: move(entry, device) for at, entry in enumerate(itertools.islice(entries, size))})
            for size, device in zip(sizes, devices, strict=True)
        ]
        per_sample += shards
    else:
        is_mapping = isinstance(node, Mapping)
        is_output = is_mapping and dataclasses.is_dataclass(node)
        pieces = {
            key: _scatter(part, plan, trees.below(path, key), is_output)
            for key, part in parts.items()
            if is_mapping or key not in derived
        }
        shards = [trees.rebuild(node, {key: each[at] for key, each in pieces.items()}) for at in range(len(devices))]
    for name, value in attributes.of(node).items():
        if name not in derived:
            for shard, piece in zip(shards, _scatter_attribute(value, plan, f"{path}.{name}"), strict=True):
                attributes.assign(shard, {name: piece})
    return [attributes.derive(shard, derived) for shard in shards] if derived else shards


def _scatter_attribute(value: Any, plan: _Plan, path: str) -> list:
    entries = len(value) if trees.is_sequence(value) else readings.length(value, plan.dim)
    if entries is not None and entries == plan.counted.samples:
        return _scatter(value, plan, path)
    return [_move_attribute(value, device) for device in plan.devices]
