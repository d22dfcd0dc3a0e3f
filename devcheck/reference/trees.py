"""Taking containers apart and putting them together again, as their own type and without changing them."""

import copy
import dataclasses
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


def _registration(node: Any) -> Any:
    return next((registered[cls] for cls in type(node).__mro__ if cls in registered), None) if registered else None


def children(node: Any) -> Children | None:
    """A container's parts, by key, field or position. None for a leaf."""
    if type(node) is dict:
        return node
    if registration := _registration(node):
        return dict(registration[0](node))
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
    kind = type(like)
    if kind is dict:
        return parts
    if registration := _registration(like):
        return registration[1](parts)
    if isinstance(like, list | tuple | deque | UserList):
        return kind._make(parts.values()) if hasattr(kind, "_make") else kind(list(parts.values()))
    if isinstance(like, Mapping):
        return _rebuild_mapping(like, parts)
    made = copy.copy(like)
    for name, value in parts.items():
        object.__setattr__(made, name, value)  # the dataclass may be frozen
    return made


def _rebuild_mapping(like: Any, parts: Children) -> Any:
    kind: Any = type(like)
    # A shallow copy of any other mapping would share its items with the original.
    if not isinstance(like, dict | UserDict) or getattr(like, "__dict__", None) is like:
        return kind(parts)
    made = copy.copy(like)
    for key in [key for key in like if key not in parts]:
        del made[key]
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
    return isinstance(node, list | tuple | deque | UserList) and not hasattr(node, "_fields")


def below(path: str, key: Any) -> str:
    return f"{path}[{key!r}]"


def combine(
    nodes: list[Any], at_leaves: Callable[[list[Any], list[int], str], Any], path: str = "tree", who: Any = None
) -> Any:
    """One tree from several. `at_leaves` gets the values at a path, which trees have one, and the path.

    A tree that lacks a key, a position or everything (None) is left out there.
    """
    present = [(at, node) for at, node in zip(who or range(len(nodes)), nodes, strict=True) if node is not None]
    parted = [(at, node, children(node)) for at, node in present]
    containers = [(at, node, parts) for at, node, parts in parted if parts is not None]
    values = [(at, node) for at, node, parts in parted if parts is None]
    filled = [container for container in containers if container[2]]
    if len({is_sequence(node) for _, node, _ in filled}) > 1 or (values and filled):
        found = ", ".join(sorted({type(node).__name__ for _, node in present}))
        raise ValueError(f"{path} differs in kind: {found}")
    if values:
        return at_leaves([node for _, node in values], [at for at, _ in values], path)
    if not filled:
        return containers[0][1] if containers else None
    keys = dict.fromkeys(key for _, _, parts in filled for key in parts)
    holders = [at for at, _, _ in filled]
    merged = {
        key: combine([parts.get(key) for _, _, parts in filled], at_leaves, below(path, key), holders) for key in keys
    }
    return rebuild(filled[0][1], merged)
