"""Looks into the user's objects, and finds the names under which they are held. It runs none of the user's code."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Container, Iterator
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from ..frameworks.ownership import USER
from ..frameworks.registry import PACKAGES
from . import stacks

MOST_ITEMS = 200  # looked at in one container
DEPTH = 3

# Their objects hold much, and little of it is the user's. A batch may be of a class from Transformers.
_OPAQUE = {"builtins", "logging", "threading", *PACKAGES} - {"transformers", "devcheck"}


def is_a(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` asks the object for its `__class__`, which sets a lazy proxy to work."""
    return issubclass(type(value), kinds)


def variables_of_user(frames: list[FrameType]) -> list[tuple[str, Any]]:
    """Outermost first."""
    scopes = [stacks.variables(frame) for frame in reversed(frames) if stacks.owner(frame) == USER]
    return [item for scope in scopes for item in scope.items() if not str(item[0]).startswith("__")]


def paths_to(targets: Container[int], variables: list[tuple[str, Any]]) -> Iterator[tuple[int, str]]:
    """Each attribute or key that holds one of the objects with these ids."""
    seen: set[int] = set()
    for name, value in variables:
        yield from _search(targets, value, name, DEPTH, seen)


def _search(targets: Container[int], holder: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[int, str]]:
    # A position in a list may differ by rank, so it is no name.
    if id(holder) in seen or type(holder) in (list, tuple):
        return
    seen.add(id(holder))
    for suffix, value in members(holder):
        if id(value) in targets:
            yield id(value), path + suffix
        if depth > 1:
            yield from _search(targets, value, path + suffix, depth - 1, seen)


def _held_by_user(frame: FrameType) -> list[tuple[str, Any]]:
    variables = variables_of_user(stacks.walk(frame))
    return [*variables, *((name + suffix, part) for name, value in variables for suffix, part in members(value))]


def parameters_of_modules_in_reach(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Of the modules that the user's variables hold."""
    for name, value in _held_by_user(frame):
        if is_module(value):
            yield from parameters_of(value, f"{name}.").items()


def parameters_in_reach(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Those of modules, then the tensors that the user's variables hold themselves."""
    yield from parameters_of_modules_in_reach(frame)
    yield from ((name, value) for name, value in _held_by_user(frame) if is_a(value, sys.modules["torch"].Tensor))


def parameters_of(root: Any, prefix: str = "") -> dict[str, Any]:
    """As `named_parameters()` gives them, which a module may override."""
    found: dict[int, tuple[str, Any]] = {}
    modules, seen = [(prefix, root)], set()
    while modules:
        prefix, module = modules.pop()
        if id(module) not in seen and is_module(module):
            seen.add(id(module))
            registries = fields(module)
            for name, parameter in registries["_parameters"].items():
                if parameter is not None:
                    found.setdefault(id(parameter), (prefix + name, parameter))
            modules += [(f"{prefix}{name}.", child) for name, child in registries["_modules"].items()][::-1]
    return dict(found.values())


def members(holder: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the suffix that reaches it."""
    kind = type(holder)
    if issubclass(kind, dict):
        items: Any = ((f"[{key!r}]", value) for key, value in dict.items(holder) if type(key) in (str, int))
    elif kind in (list, tuple):
        items = ((f"[{index}]", value) for index, value in enumerate(holder))
    elif is_module(holder) or str(kind.__module__).partition(".")[0] not in _OPAQUE:
        attributes = dict(fields(holder))
        for registry in ("_modules", "_parameters", "_buffers"):
            if is_a(attributes.get(registry), dict):
                attributes.update(dict.items(attributes.pop(registry)))
        items = ((f".{name}", value) for name, value in attributes.items())
    else:
        items = ()
    return iter(list(itertools.islice(items, MOST_ITEMS)))


def fields(holder: Any) -> dict[str, Any]:
    """Its `__dict__`, unless its class computes that."""
    slot = next((vars(kind)["__dict__"] for kind in type(holder).__mro__ if "__dict__" in vars(kind)), None)
    is_stored = type(slot) in (GetSetDescriptorType, MemberDescriptorType) and not is_a(holder, type)
    return slot.__get__(holder) if is_stored else {}  # type: ignore[union-attr]


def is_module(value: Any) -> bool:
    return is_a(value, sys.modules["torch"].nn.Module) and "_modules" in fields(value)
