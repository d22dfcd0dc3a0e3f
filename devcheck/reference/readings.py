"""Whether a list or tuple has an entry for each sample, or fields that each hold the whole batch."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from . import trees

FEW = 3  # so many entries are common as fields, as in `(x, y, mask)`, and as a setting, such as a size or a colour
ARRAY = (Tensor, np.ndarray)
_COMPARED = 5  # a sequence whose first entries are alike counts as alike, which saves going through a long one
_PLAIN = frozenset((bool, int, float, str, type(None)))

REMEDY = (
    "wrap it in `PerSample(...)` if it has an entry for each sample, "
    "or in `Fields(...)` if its entries are for the whole batch"
)


class PerSample(list):
    """A list with an entry for each sample. Each shard gets some of the entries."""


class Fields(list):
    """A list whose entries are for the whole batch. Each shard gets all of them, with their tensors split."""


class AmbiguousError(ValueError):
    def __init__(self, path: str, sizes: Iterable[int] = (), also: str = "") -> None:
        self.sizes = sorted(sizes)
        counts = f", as {' or '.join(map(str, self.sizes))} samples" if len(self.sizes) > 1 else ""
        super().__init__(f"{path} can be read in two ways{counts}: {REMEDY}{also}")

    def __reduce__(self) -> Any:
        return ValueError, self.args


class Count(NamedTuple):
    """The size of a batch, and what told it."""

    samples: int | None
    # "tuple" is the weakest: a tuple was read by convention, which `gather` does not rely on.
    source: Literal["tensors", "ragged", "values", "tuple"] = "tensors"
    fields: frozenset[int] = frozenset()  # the ids of the sequences that were read as fields to find it


def length(leaf: Any, dim: int) -> int | None:
    return leaf.shape[dim] if isinstance(leaf, ARRAY) and -leaf.ndim <= dim < leaf.ndim else None


def arrays(node: Any, dim: int) -> list[Any]:
    """The tensors and NumPy arrays in `node` that have the dimension `dim`."""
    if isinstance(node, ARRAY):
        return [node] if -node.ndim <= dim < node.ndim else []
    if type(node) in _PLAIN or (type(node) in (list, tuple) and _PLAIN.issuperset(map(type, node))):
        return []
    found = []
    for part in node if type(node) in (list, tuple) else (trees.children(node) or {}).values():
        found += arrays(part, dim)
    return found


def is_scalar(node: Any) -> bool:
    return isinstance(node, numbers.Number | np.bool_) or (isinstance(node, ARRAY) and not node.ndim)


def are_alike(entries: Sequence[Any]) -> bool:
    """Samples are of one kind, dtype and number of dimensions. `[images, labels]` are not."""
    if len(kinds := set(map(type, entries))) == 1 and kinds <= _PLAIN:
        return True
    telling = list(itertools.islice(itertools.filterfalse(_is_blank, entries), _COMPARED))
    if any(isinstance(entry, PerSample) for entry in telling):
        return False
    return all(_alike(telling[0], entry) for entry in telling[1:]) and not _ends_in_a_column(entries)


def _is_blank(node: Any) -> bool:
    """A sample without data may have any placeholder."""
    return node is None or (isinstance(node, ARRAY) and not (node.numel() if isinstance(node, Tensor) else node.size))


def _alike(one: Any, other: Any) -> bool:
    if _is_blank(one) or _is_blank(other):
        return True
    if isinstance(one, ARRAY) and isinstance(other, ARRAY):
        return one.ndim == other.ndim and (one.dtype == other.dtype or _are_text(one, other))
    if is_scalar(one) or is_scalar(other):
        return is_scalar(one) and is_scalar(other)
    if trees.is_sequence(one) and trees.is_sequence(other):
        return not one or not other or _alike(one[0], other[0])
    parts, others = trees.children(one), trees.children(other)
    if parts is None or others is None:
        return isinstance(one, type(other)) or isinstance(other, type(one))
    common = parts.keys() & others.keys()
    return not parts or not others or (bool(common) and all(_alike(parts[key], others[key]) for key in common))


def _are_text(*both: Any) -> bool:
    return all(isinstance(each, np.ndarray) and each.dtype.kind in "SU" for each in both)


def _ends_in_a_column(entries: Sequence[Any]) -> bool:
    """Features and a column of targets, or images and a mask of one channel."""
    if len(entries) != 2 or not all(isinstance(entry, ARRAY) for entry in entries):
        return False
    x, y = entries
    return x.ndim == y.ndim and x.ndim in (2, 4) and len(x) == len(y) and y.shape[1] == 1 < x.shape[1]


def holds_records(node: Any) -> bool:
    """Whether its entries are dicts, `(image, label)` pairs or the like, as samples often are."""
    return any(trees.children(entry) and not (trees.is_sequence(entry) and are_alike(entry)) for entry in node)


def _may_be_images(found: list[Any], dim: int) -> bool:
    return dim == 0 and all(each.ndim == 3 and len(each) in (1, 3) for each in found)


def _are_images(node: Any, found: list[Any], dim: int) -> bool:
    """Too many to be fields, and of different sizes, which is why they were not stacked."""
    return len(node) > FEW and _may_be_images(found, dim) and len({each.shape for each in found}) > 1


def may_be_a_setting(node: Any) -> bool:
    """A size, a colour or a padding. Four different integers are ids."""
    if len(node) > FEW + 1 or not all(leaf is None or is_scalar(leaf) for leaf in trees.leaves(node)):
        return False
    are_ids = all(isinstance(entry, numbers.Integral) for entry in node) and len(set(node)) == len(node)
    return len(node) <= FEW or not are_ids


def count(batch: Any, dim: int) -> Count:
    """By a `PerSample` or by the tensors that can only be fields, and else by the lists and tuples."""
    if isinstance(batch, Tensor):
        return Count(length(batch, dim))
    level: list[tuple[str, Any]] = [("batch", batch)]
    undecided: dict[str, Any] = {}
    fields: set[int] = set()
    lengths: list[int] = []
    while level:
        sequences = []
        for path, node in level:  # it grows
            if isinstance(node, PerSample):
                return Count(len(node), "tensors", frozenset(fields))
            if (found := length(node, dim)) is not None:
                lengths.append(found)
            elif trees.is_sequence(node) and not isinstance(node, Fields):
                sequences.append((path, node))
            elif hasattr(node, trees.ENCODINGS) and isinstance(ids := node.get("input_ids"), list):
                is_batch = bool(ids) and isinstance(ids[0], list)  # a tokenizer gives a row for each text
                lengths.append(len(ids) if is_batch else 1)
            else:
                level += _below(path, node)
        if any(each != 1 for each in lengths):
            return Count(next(each for each in lengths if each != 1), "tensors", frozenset(fields))
        level = []
        for path, node in sequences:
            if _are_fields(node, dim):
                fields.add(id(node))
                level += _below(path, node)
            elif node:
                undecided[path] = node
    return _count_sequences(undecided, dim, has_row=bool(lengths))._replace(fields=frozenset(fields))


def _below(path: str, node: Any) -> list[tuple[str, Any]]:
    return [(trees.below(path, key), part) for key, part in (trees.children(node) or {}).items()]


def _are_fields(node: Any, dim: int) -> bool:
    if not are_alike(node):
        return isinstance(node, tuple) or any(trees.children(each) or arrays(each, dim) for each in node)
    # The lengths in `(x, y)` differ by mistake or to broadcast, which does not make two samples of it.
    return isinstance(node, tuple) and len(node) <= FEW and len({length(entry, dim) for entry in node} - {None}) > 1


def _count_sequences(sequences: dict[str, Any], dim: int, has_row: bool) -> Count:
    """The one size that all the sequences allow. `has_row` says that there is a tensor of length 1 beside them."""
    with_data = {path: node for path, node in sequences.items() if arrays(node, dim)}
    plain = {path: node for path, node in sequences.items() if path not in with_data}
    telling = {path: node for path, node in plain.items() if not may_be_a_setting(node)}
    if not with_data:
        return Count(1) if has_row else _count_values(telling or plain, plain, dim)
    allowed = [_sizes(node, dim) or set() for node in with_data.values()]
    sizes = set.intersection(*allowed)
    if len(sizes) == 1:
        return Count(min(sizes), "ragged" if sizes in allowed and _has_ragged(with_data.values(), dim) else "tensors")
    if has_row and 1 in sizes:
        return Count(1)
    if len(told := sizes.intersection(*(_sizes(node, dim) or () for node in telling.values()))) == 1:
        return Count(min(told), "values")
    if all(_is_tuple_of_fields(node, dim) for node in with_data.values()):
        lengths = {each.shape[dim] for each in arrays(list(with_data.values()), dim)}
        if len(lengths) == 1 and not any(len(node) in sizes - lengths for node in plain.values()):
            return Count(min(lengths), "tuple")
    raise AmbiguousError(next(iter(with_data)), sizes or set.union(*allowed) - {1})


def _has_ragged(sequences: Iterable[Any], dim: int) -> bool:
    return any(not _sizes_as_fields(node, dim) for node in sequences)


def _count_values(telling: dict[str, Any], plain: dict[str, Any], dim: int) -> Count:
    """For a batch without tensors."""
    if not plain:
        return Count(None)
    lists = {path: node for path, node in plain.items() if path in telling or not isinstance(node, tuple)}
    allowed = [_sizes(node, dim) or set() for node in lists.values()]
    sizes = set.intersection(*allowed)
    if len(sizes) != 1:
        raise AmbiguousError(next(iter(lists)), sizes or set.union(*allowed))
    numbers_only = all(isinstance(node, tuple) and not isinstance(node[0], str) for node in lists.values())
    return Count(min(sizes), "tuple" if numbers_only else "values")


def _is_tuple_of_fields(node: Any, dim: int) -> bool:
    found = arrays(node, dim)
    flat = not any(trees.is_sequence(entry) for entry in node)
    are_rgb = _may_be_images(found, dim) and len(found[0]) == 3
    return isinstance(node, tuple) and len(node) <= FEW and flat and not are_rgb


def _sizes(node: Any, dim: int) -> set[int] | None:
    """The batch sizes that `node` fits. None stands for any."""
    if (found := length(node, dim)) is not None:
        return {found}
    if isinstance(node, PerSample):
        return {len(node)}
    if not trees.is_sequence(node) or isinstance(node, Fields) or not are_alike(node):
        return _sizes_as_fields(node, dim)
    if _are_images(node, arrays(node, dim), dim):
        return {len(node)}
    return {len(node)} | (_sizes_as_fields(node, dim) or set())


def _sizes_as_fields(node: Any, dim: int) -> set[int] | None:
    """Lists of plain values count only where there is no tensor: beside one, they may go to every shard."""
    parts = [part for part in (trees.children(node) or {}).values() if type(part) not in _PLAIN]
    with_data = (part for part in parts if arrays(part, dim))
    first = next(with_data, None)
    if first is None and not trees.is_sequence(node):
        return None
    common = None
    for part in parts if first is None else itertools.chain([first], with_data):
        if (sizes := _sizes(part, dim)) is not None:
            common = sizes if common is None else common & sizes
            if not common:
                break
    return common


def is_per_sample(node: Any, size: Count, dim: int, path: str, in_output: bool = False) -> bool:
    """How `scatter` reads a container. `in_output` says that it is a field of a `ModelOutput`."""
    if isinstance(node, PerSample):
        if len(node) != size.samples:
            raise ValueError(f"{path} has {len(node)} entries, and the batch has {size.samples} samples")
        return True
    if not trees.is_sequence(node) or isinstance(node, Fields) or len(node) != size.samples or id(node) in size.fields:
        return False
    if len(node) <= 1:
        return True  # there is one shard, which gets all of it
    found, is_tuple = arrays(node, dim), isinstance(node, tuple)
    if not found:
        return _are_values_per_sample(node, size, path)
    lengths = {each.shape[dim] for each in found}
    if is_tuple and in_output and lengths == {len(node)}:
        return False
    fits = len(node) in (_sizes_as_fields(node, dim) or ())
    broadcasts = lengths == {1, len(node)}
    if not are_alike(node):
        return not (fits or broadcasts or is_tuple)
    if not fits:
        if is_tuple and broadcasts:
            raise AmbiguousError(path)
        return True
    if lengths == {len(node)}:
        if _are_images(node, found, dim):
            return True
        # Three RGB images beside three targets that could not be stacked: nothing here was collated.
        if size.source == "ragged" and len(node) == 3 and all(length(each, 0) and each.ndim <= 3 for each in node):
            return True
        if size.source == "tensors" and _is_tuple_of_fields(node, dim) and not holds_records(node):
            return False
    raise AmbiguousError(path)


def _are_values_per_sample(node: Any, size: Count, path: str) -> bool:
    is_square = all(trees.is_sequence(entry) and len(entry) == len(node) for entry in node)
    if not are_alike(node):
        return not (is_square or isinstance(node, tuple))
    # DataLoader collates a pair of strings for each sample into a list of two tuples.
    collated = is_square and all(isinstance(entry, tuple) and isinstance(entry[0], str) for entry in node)
    if collated or (is_square and size.source != "tensors") or (isinstance(node, tuple) and may_be_a_setting(node)):
        raise AmbiguousError(path)
    return True
