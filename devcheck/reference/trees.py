"""Taking containers apart and putting them together again, as their own type and without changing them."""

import copy
import dataclasses
import functools
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Children = dict[Any, Any]

# A fast tokenizer's BatchEncoding keeps an entry for each sample here, beside its items.
ENCODINGS = "_encodings"

registered: dict[type, tuple[Callable[[Any], Mapping[str, Any]], Callable[[dict[str, Any]], Any]]] = {}


def register(cls: type[T], unpack: Callable[[T], Mapping[str, Any]], pack: Callable[[dict[str, Any]], T]) -> None:
    """Treat `cls` as a container: `unpack` gives an instance's parts by name, and `pack` makes a new one of them."""
    registered[cls] = (unpack, pack)


def registration(node: Any) -> Any:
    return next((registered[cls] for cls in type(node).__mro__ if cls in registered), None) if registered else None


def children(node: Any) -> Children | None:
    """A container's parts, by key, field or position. None for a leaf."""
    if type(node) is dict:
        return node
    if type(node) is list or type(node) is tuple:
        return dict(enumerate(node))
    if functions := registration(node):
        return dict(functions[0](node))
    if isinstance(node, torch.Tensor | str | bytes | torch.Size):
        return None
    if isinstance(node, list | tuple | deque | UserList):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        encodings = getattr(node, "__dict__", {}).get(ENCODINGS)
        return {**node, ENCODINGS: encodings} if encodings else dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {
            field.name: getattr(node, field.name) for field in dataclasses.fields(node) if hasattr(node, field.name)
        }
    return None


def rebuild(like: Any, parts: Children) -> Any:
    """A container of the same type as `like`, which holds `parts`."""
    kind: Any = type(like)
    if kind is dict:
        return parts
    if functions := registration(like):
        return functions[1](parts)
    if kind is list or kind is tuple:
        return kind(parts.values())
    if isinstance(like, list | tuple | deque | UserList):
        made = new_sequence(kind, list(parts.values()), like.maxlen if isinstance(like, deque) else None)
        if hasattr(like, "__dict__"):
            vars(made).update({**vars(like), **vars(made)})
    elif isinstance(like, Mapping):
        made = _rebuild_mapping(like, parts)
    else:
        made = copy.copy(like)
        for name, value in parts.items():
            object.__setattr__(made, name, value)  # the dataclass may be frozen
    for name in cached_properties(kind):  # they were worked out from the old parts
        getattr(made, "__dict__", {}).pop(name, None)
    return made


@functools.lru_cache(256)
def cached_properties(kind: Any) -> list[str]:
    members = [member for cls in kind.__mro__ for member in vars(cls).items()]
    return [name for name, value in members if isinstance(value, functools.cached_property)]


def new_sequence(kind: Any, entries: list[Any], maxlen: int | None = None) -> Any:
    """It bypasses a subclass's constructor, which may take anything."""
    if issubclass(kind, tuple):
        return kind(entries) if hasattr(kind, "n_fields") else tuple.__new__(kind, entries)
    made = kind.__new__(kind)
    if issubclass(kind, deque):
        deque.__init__(made, entries, maxlen if maxlen is None or len(entries) <= maxlen else None)
    elif issubclass(kind, UserList):
        made.data = entries
    else:
        list.extend(made, entries)
    return made


def _rebuild_mapping(like: Any, parts: Children) -> Any:
    kind: Any = type(like)
    # A shallow copy of any other mapping would share its items with the original.
    if not isinstance(like, dict | UserDict) or getattr(like, "__dict__", None) is like:
        return kind(parts)
    made = copy.copy(like)
    if list(like) != [key for key in parts if key != ENCODINGS]:
        made.clear()  # the keys take the order of `parts`
    for key, value in parts.items():
        if key == ENCODINGS:
            vars(made)[key] = value
        else:
            made[key] = value
    return made


def leaves(node: Any) -> Iterator[Any]:
    parts = children(node)
    if parts is None:
        yield node
    else:
        for part in parts.values():
            yield from leaves(part)


def is_sequence(node: Any) -> bool:
    """Named tuples, and results such as `torch.max`'s, are records instead."""
    if type(node) is list or type(node) is tuple:
        return True
    is_record = hasattr(type(node), "_fields") or hasattr(type(node), "n_fields") or registration(node)
    return isinstance(node, list | tuple | deque | UserList) and not (is_record or isinstance(node, torch.Size))


def below(path: str, key: Any) -> str:
    return f"{path}[{key!r}]"
