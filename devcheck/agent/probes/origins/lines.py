"""Remembers the line for as long as the object lives, and keeps nothing alive."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ....protocol.values import Stack
from ... import stacks
from ...patching import before

MOST_OBJECTS = 50_000

_made_at: dict[int, tuple[weakref.ref, Stack]] = {}


def install() -> None:
    torch = sys.modules["torch"]
    before(torch.nn.Module, "register_parameter", _remember)
    before(torch.utils.data.Subset, "__init__", _remember)


def of(made: Any) -> Stack:
    """Empty if it is not known, as for a copy."""
    held, frames = _made_at.get(id(made), (None, ()))
    return frames if held and held() is made else ()


def _remember(made: Any, /, *_: Any, **__: Any) -> None:
    if of(made):
        return
    if len(_made_at) >= MOST_OBJECTS:
        _made_at.clear()
    _made_at[id(made)] = weakref.ref(made), (stacks.describe(stacks.nearest_user(sys._getframe())),)
