"""Finds the name under which the user's code holds an object."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import stacks

MOST_ITEMS = 200  # looked at in one container
DEPTH = 3

_names: dict[int, str] = {}


def name_of(target: Any, frames: list[FrameType]) -> str:
    """The same answer on every rank that runs the same code, and for as long as the object lives."""
    if id(target) not in _names:
        _names[id(target)] = _search(target, frames)
        weakref.finalize(target, _names.pop, id(target), None)
    return _names[id(target)]


def _search(target: Any, frames: list[FrameType]) -> str:
    # An attribute or key before a variable, which may be a parameter or a loop's.
    variables = _variables(frames)
    seen: set[int] = set()
    held = (path for name, value in variables for path in _paths_to(target, value, name, DEPTH, seen))
    named = (name for name, value in variables if value is target)
    found = next(itertools.chain(held, named), "")
    # The same module is `model` on the outside and `self` within.
    return found.partition(".")[2] or found


def _variables(frames: list[FrameType]) -> list[tuple[str, Any]]:
    """The user's, outermost first."""
    scopes = [frame.f_locals for frame in reversed(frames) if stacks.owner(frame) == stacks.USER]
    return [item for scope in scopes for item in list(scope.items()) if not item[0].startswith("__")]


def parameters_in_reach(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The parameters of the modules that the user's variables hold, then those that they hold themselves."""
    torch, variables = sys.modules["torch"], _variables(list(stacks.walk(frame)))
    held = [*variables, *((name + suffix, part) for name, value in variables for suffix, part in members(value))]
    for name, value in held:
        if issubclass(type(value), torch.nn.Module):
            yield from torch.nn.Module.named_parameters(value, name)
    yield from ((name, value) for name, value in held if issubclass(type(value), torch.Tensor))


def members(holder: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the suffix that reaches it. This runs none of the user's code."""
    kind = type(holder)
    if issubclass(kind, dict):
        items: Any = ((f"[{key!r}]", value) for key, value in dict.items(holder) if type(key) in (str, int))
    elif kind in (list, tuple):
        items = ((f"[{index}]", value) for index, value in enumerate(holder))
    elif is_module(holder) or kind.__module__.partition(".")[0] not in _OPAQUE:
        fields = dict(_fields(holder))
        for registry in ("_modules", "_parameters", "_buffers"):
            if issubclass(type(fields.get(registry)), dict):
                fields.update(fields.pop(registry))
        items = ((f".{name}", value) for name, value in fields.items())
    else:
        items = ()
    return iter(list(itertools.islice(items, MOST_ITEMS)))


_OPAQUE = {"builtins", "torch", "numpy", "lightning", "pytorch_lightning", "logging", "threading", "accelerate"}


def _fields(holder: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def is_module(value: Any) -> bool:
    return "_modules" in _fields(value) and not isinstance(value, type)


def _paths_to(target: Any, holder: Any, path: str, depth: int, seen: set[int]) -> Iterator[str]:
    # A position in a list may differ by rank, so it is no name.
    if holder is target or id(holder) in seen or type(holder) in (list, tuple):
        return
    seen.add(id(holder))
    for suffix, value in members(holder):
        if value is target:
            yield path + suffix
        elif depth > 1:
            yield from _paths_to(target, value, path + suffix, depth - 1, seen)
