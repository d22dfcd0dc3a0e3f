"""Joining the outputs of replicas."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from . import attributes, readings, trees
from .batches import Device, move
from .readings import ARRAY, FEW, Fields, PerSample

T = TypeVar("T")


class _Plan(NamedTuple):
    device: Device
    dim: int
    sizes: list[int | None]
    sizes_given: bool  # and not read from the outputs
    per_sample: frozenset[int]  # the ids of sequences that are known to have an entry for each sample


def gather(outputs: Sequence[T], device: Device, dim: int = 0, sizes: Sequence[int] | None = None) -> T:
    """Join the replicas' outputs on `device`, wherever each is. Scalars become a vector, an entry for each replica.

    `sizes` are the shards' sample counts. They tell per-sample lists apart where the outputs themselves do not.
    """
    return join(outputs, device, dim, sizes, ())


def join(outputs: Sequence[T], device: Device, dim: int, sizes: Sequence[int] | None, per_sample: Sequence[Any]) -> T:
    if not outputs:
        raise ValueError("gather needs at least one output")
    if sizes and len(sizes) != len(outputs):
        raise ValueError(f"there are {len(outputs)} outputs and {len(sizes)} sizes")
    if isinstance(outputs[0], Tensor):
        return _join_tensors(list(outputs), device, dim, "output")
    counts: list[int | None] = list(sizes) if sizes else [_size(output, dim) for output in outputs]
    return _join(list(outputs), _Plan(device, dim, counts, bool(sizes), frozenset(map(id, per_sample))), "output")


def _size(output: Any, dim: int) -> int | None:
    try:
        count = readings.count(output, dim)
    except readings.AmbiguousError:
        return None
    return None if count.source == "tuple" else count.samples


def _join(nodes: list[Any], plan: _Plan, path: str) -> Any:
    first = nodes[0]
    if any(isinstance(node, Tensor) for node in nodes):
        return _join_tensors(nodes, plan.device, plan.dim, path)
    all_parts = [parts for node in nodes if (parts := trees.children(node)) is not None]
    if not all_parts:
        return _join_values(nodes, plan.device, plan.dim)
    if len(all_parts) < len(nodes):
        raise ValueError(f"{path} differs in kind between replicas: {[type(node).__name__ for node in nodes]}")
    derived = attributes.derived(nodes, path)
    if all(map(trees.is_sequence, nodes)) and _are_per_sample(nodes, plan, path):
        joined = {at: move(entry, plan.device) for at, entry in enumerate(itertools.chain(*nodes))}
    elif any(parts.keys() != all_parts[0].keys() for parts in all_parts):
        raise ValueError(f"{path} has different entries on different replicas: {[list(parts) for parts in all_parts]}")
    else:
        joined = {
            key: _join([each[key] for each in all_parts], plan, trees.below(path, key))
            for key in all_parts[0]
            if isinstance(first, Mapping) or key not in derived
        }
    made = trees.rebuild(first, joined)
    for name in {name for node in nodes for name in attributes.of(node)} - derived:
        attributes.assign(made, {name: _join_attribute(nodes, name, plan, path)})
    return attributes.derive(made, derived)


def _join_attribute(nodes: list[Any], name: str, plan: _Plan, path: str) -> Any:
    values: list[Any] = [getattr(node, name, None) for node in nodes]
    entries = [len(value) if trees.is_sequence(value) else readings.length(value, plan.dim) for value in values]
    if None not in entries and entries == plan.sizes:
        return _join(values, plan, f"{path}.{name}")
    value = attributes.agreed(nodes, name, path)
    return value.to(plan.device) if isinstance(value, Tensor) else value


def _are_per_sample(nodes: list[Any], plan: _Plan, path: str) -> bool:
    first, lengths = nodes[0], [len(node) for node in nodes]
    if any(isinstance(node, Fields) for node in nodes):
        return False
    if any(isinstance(node, PerSample) for node in nodes) or all(id(node) in plan.per_sample for node in nodes):
        return True
    is_tuple, matches = isinstance(first, tuple), lengths == plan.sizes
    if len(set(lengths)) > 1:
        return matches or not is_tuple or all(map(readings.are_alike, nodes))
    if not first:
        return False
    found = [readings.arrays(node, plan.dim) for node in nodes]
    hold_batch = all(
        each.shape[plan.dim] == size for arrays, size in zip(found, plan.sizes, strict=True) for each in arrays
    )
    if not any(found):
        verdict = _read_values(nodes, plan, matches)
    elif not matches and (hold_batch or plan.sizes_given):
        verdict = False
    elif not all(map(readings.are_alike, nodes)):
        verdict = matches and not is_tuple and not _can_join(nodes, plan.dim)
    else:
        verdict = _read_tensors(nodes, found, plan, matches, hold_batch)
    if verdict is None and len(nodes) > 1:
        also = "" if plan.sizes_given else "; the shards' sample counts, as `sizes=`, may also tell"
        raise readings.AmbiguousError(path, also=also)
    return (matches or not is_tuple) if verdict is None else verdict  # one replica's entries stay as they are


def _read_values(nodes: list[Any], plan: _Plan, matches: bool) -> bool | None:
    """Whether equally long sequences of names, numbers and the like are per-sample. None if it cannot be told."""
    first, entries = nodes[0], list(itertools.chain(*nodes))
    are_losses = all(isinstance(entry, Tensor) for entry in entries)
    if isinstance(first, tuple):
        if not all(map(readings.are_alike, nodes)):
            return False
        if not matches:
            return None if None in plan.sizes and not are_losses and any(map(readings.is_scalar, first)) else False
        if len(first) > FEW:
            return True
        if are_losses or all(entry is None for entry in entries):
            return False
        return None if readings.may_be_a_setting(first) else True
    if matches:
        return None if are_losses and 1 < len(first) <= FEW else True
    if None in plan.sizes:
        return None
    if not all(map(readings.are_alike, nodes)) or any(isinstance(leaf, Tensor) for leaf in trees.leaves(first)):
        return False
    nested = zip(nodes, plan.sizes, strict=True)
    if all(trees.is_sequence(entry) and len(entry) == size for node, size in nested for entry in node):
        return False
    # Lists that differ may be fields, or a selection that happens to be equally long on every replica.
    return False if all(attributes.same(node, first) for node in nodes) else None


def _read_tensors(
    nodes: list[Any], found: list[list[Any]], plan: _Plan, matches: bool, hold_batch: bool
) -> bool | None:
    """The same for sequences whose entries are alike and hold tensors.

    `matches`: each has an entry for each sample of its shard. `hold_batch`: each tensor has a row for each.
    """
    first = nodes[0]
    is_square = trees.is_sequence(first[0]) and len(first[0]) == len(first) and readings.are_alike(first[0])
    if matches and not (hold_batch or is_square or isinstance(first, tuple)):
        return True
    if not _can_join(nodes, plan.dim):
        return matches or None in plan.sizes
    if not isinstance(first, tuple):
        return None
    if readings.holds_records(first):
        return True if matches and not hold_batch else None
    if matches and not hold_batch:
        return True if plan.sizes_given and len(first) > FEW else None
    # Models return fields as tuples of tensors, or tuples of those: `(logits, hidden)`, or one for each layer.
    return False


def _can_join(nodes: Sequence[Any], dim: int) -> bool:
    """Whether the replicas' entries could be joined as fields, position by position."""
    if all(isinstance(node, ARRAY) for node in nodes):
        shapes = {tuple(-1 if at == dim % node.ndim else size for at, size in enumerate(node.shape)) for node in nodes}
        return len(shapes) == 1
    all_parts = [parts for node in nodes if (parts := trees.children(node)) is not None]
    if not all_parts:
        return all(map(readings.is_scalar, nodes)) or not any(isinstance(node, ARRAY) for node in nodes)
    if len(all_parts) < len(nodes):
        return False
    if any(parts.keys() != all_parts[0].keys() for parts in all_parts):
        return all(map(trees.is_sequence, nodes))
    return all(_can_join([parts[key] for parts in all_parts], dim) for key in all_parts[0])


def _join_tensors(nodes: list[Any], device: Device, dim: int, path: str) -> Tensor:
    try:
        moved = [(node if isinstance(node, Tensor) else torch.as_tensor(node)).to(device) for node in nodes]
        return torch.cat(moved, dim) if moved[0].ndim else torch.stack(moved)
    except (RuntimeError, TypeError) as error:
        shapes = [tuple(node.shape) if hasattr(node, "shape") else type(node).__name__ for node in nodes]
        raise ValueError(
            f"cannot join {path}, which is {shapes} on the replicas: {error} "
            "Pad them alike, or wrap a list of samples in `PerSample(...)`"
        ) from error


def _join_values(nodes: list[Any], device: Device, dim: int) -> Any:
    first = nodes[0]
    if isinstance(first, np.ndarray | np.generic):
        return np.concatenate(nodes, dim) if first.ndim else np.stack(nodes)
    if all(isinstance(node, numbers.Real) and not isinstance(node, bool) for node in nodes):
        if any(isinstance(node, float) for node in nodes):
            return torch.tensor(nodes, dtype=torch.float64, device=device)
        fits = all(-(2**63) <= node < 2**63 for node in nodes)
        return torch.tensor(nodes, device=device) if fits else nodes
    return first if all(node is first or node == first for node in nodes) else nodes
