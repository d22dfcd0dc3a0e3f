"""What a container holds beside its parts, such as a length that its `__post_init__` worked out."""

import copy
import dataclasses
import functools
from collections import UserDict, UserList, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import trees

_BARE = frozenset((dict, list, tuple))


def of(node: Any) -> dict[str, Any]:
    """The instance's attributes that `trees.children` leaves out. A registered type looks after its own."""
    if type(node) in _BARE or trees.registration(node):
        return {}
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return {}  # its attributes are where it stores its items
    kind: Any = type(node)
    found = dict(getattr(node, "__dict__", {}))
    for name in _slots(kind):
        if hasattr(node, name):
            found[name] = getattr(node, name)
    skipped = {trees.ENCODINGS, "__orig_class__", *trees.cached_properties(kind)}
    if isinstance(node, UserDict | UserList):
        skipped.add("data")
    if isinstance(node, Mapping):
        # A ModelOutput repeats its items as attributes, and has None for the rest.
        skipped.update(name for name, value in node.items() if name in found and found[name] is value)
        skipped.update(name for name, value in found.items() if value is None and getattr(kind, name, 0) is None)
    elif dataclasses.is_dataclass(node):
        skipped.update(field.name for field in dataclasses.fields(node))
    return {name: value for name, value in found.items() if name not in skipped}


@functools.lru_cache(256)
def _slots(kind: Any) -> list[str]:
    slotted = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [name for names in slotted for name, each in names.items() if type(each).__name__ == "member_descriptor"]


def assign(node: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        object.__setattr__(node, name, value)  # it may be frozen
    return node


def derived(nodes: Sequence[Any], path: str) -> set[str]:
    """The attributes and `init=False` fields that follow from the other parts: the class works them out again."""
    if type(nodes[0]) in _BARE:
        return set()
    return set.intersection(*(_derived(node, path) for node in nodes))


def _derived(node: Any, path: str) -> set[str]:
    extra, late = of(node), _late_fields(node)
    if not extra and not late:
        return set()
    has_post_init = hasattr(node, "__post_init__") and not isinstance(node, Mapping)
    try:
        again = _constructed(node)
    except Exception as error:
        if has_post_init:
            raise _not_derivable(node, path, next(iter({**extra, **late}))) from error
        return set()  # its constructor takes other arguments, so the attributes came from those
    names = {name for name, value in {**extra, **late}.items() if name in again and same(again[name], value)}
    for name in extra:
        if has_post_init and name not in names and again.get(name) is not None:
            raise _not_derivable(node, path, name)
    return names


def _not_derivable(node: Any, path: str, name: str) -> ValueError:
    return ValueError(
        f"{path}.{name} cannot be worked out again by the `__post_init__` of {type(node).__name__}: `register` its type"
    )


def derive(made: Any, names: set[str]) -> Any:
    """Bring the attributes that `derived` named up to date with the parts of `made`."""
    if not names:
        return made
    again = _constructed(made)
    return assign(made, {name: again[name] for name in names if name in again})


def _late_fields(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping) or not hasattr(node, "__post_init__") or trees.registration(node):
        return {}
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {field.name: getattr(node, field.name) for field in fields if not field.init and hasattr(node, field.name)}


def _constructed(node: Any) -> dict[str, Any]:
    """The attributes that the class gives an instance with these parts."""
    kind = type(node)
    if isinstance(node, dict | UserDict | list | deque | UserList):
        if kind.__init__ in (dict.__init__, list.__init__) or hasattr(node, trees.ENCODINGS):
            return {}
        return of(kind(_copied(dict(node) if isinstance(node, Mapping) else list(node))))
    if not hasattr(node, "__post_init__"):
        return {}
    scratch = object.__new__(kind)
    for field in dataclasses.fields(node):
        if field.init:
            assign(scratch, {field.name: _copied(getattr(node, field.name))})
        elif field.default_factory is not dataclasses.MISSING:
            assign(scratch, {field.name: field.default_factory()})
    scratch.__post_init__()
    return {**of(scratch), **_late_fields(scratch)}


def _copied(node: Any) -> Any:
    """A constructor may work in place, and must not reach the caller's data."""
    if isinstance(node, Tensor):
        return node.clone()
    parts = trees.children(node)
    if parts is None:
        return copy.copy(node) if isinstance(node, np.ndarray | set) else node
    return trees.rebuild(node, {key: _copied(part) for key, part in parts.items()})


def same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        other = other.to(one.device)
        return one.shape == other.shape and bool(torch.all((one == other) | ((one != one) & (other != other))))
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=one.dtype.kind in "fc")
    parts, others = trees.children(one), trees.children(other)
    if parts is None or others is None:
        return bool(one == other or (one != one and other != other))
    return parts.keys() == others.keys() and all(same(part, others[key]) for key, part in parts.items())


def agreed(nodes: Sequence[Any], name: str, path: str) -> Any:
    """The value of an attribute that is no part of the tree, and so cannot be merged."""
    values = [getattr(node, name) for node in nodes if hasattr(node, name)]
    if not all(same(value, values[0]) for value in values):
        raise ValueError(
            f"{path}.{name} differs, and is no field or item of {type(nodes[0]).__name__}: "
            "make it one, or `register` the type"
        )
    return values[0]
