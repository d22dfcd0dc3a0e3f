"""Recognises a call stack that has been seen before, at a cost that does not grow with its depth.

A frame's callers cannot move while it lives. So a frame keeps a note of them, and a walk up the stack ends at the first
frame that has one. The note is in `f_trace`, the one slot that a frame has, and goes when the frame does.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from ...protocol.values import CallSite
from .. import stacks, threads
from ..threads import ThreadState
from .describing import Path

MOST_PATHS = 10_000
LONG_WALK, RENEW_EVERY = 8, 128  # frames; calls
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # their callers change


class _Callers:
    """One stack, from some frame outwards. There is one object for each."""

    def __init__(self, code: CodeType | None, outer: _Callers | None) -> None:
        self._kept = code, outer  # so that no other code object gets an id that is in a key

    def __call__(self, *_: Any) -> None:
        """A debugger that starts later calls this for the frame's events."""


_OUTERMOST = _Callers(None, None)
_stacks: dict[tuple, _Callers] = {}  # by the outer stack, and the innermost frame's code and position
_walks: dict[tuple, _Callers] = {}  # by all that a walk has met
_paths: dict[tuple, Path] = {}
_long_walks = itertools.count()


def path_of(innermost: FrameType, state: ThreadState | None = None) -> Path:
    """A thread of autograd's has no frame of the user's: its stack is continued by the caller of `backward()`."""
    backward = state.backward if state and state.backward and state is not threads.current() else None
    key = _stack_of(innermost), backward and _stack_of(backward)
    path = _paths.get(key)
    if path is None:
        if len(_paths) >= MOST_PATHS:
            _paths.clear()
        path = _paths[key] = Path(list(stacks.walk(innermost)), list(stacks.walk(backward)))
    return path


def describe_here() -> CallSite:
    return path_of(sys._getframe()).call_site


def _stack_of(innermost: FrameType) -> _Callers:
    met: list[object] = []
    frame: FrameType | None = innermost
    while frame is not None:
        note = frame.f_trace
        met += id(frame.f_code), frame.f_lasti
        if note is not None and type(note) is _Callers:
            met.append(note)
            break
        frame = frame.f_back
    walk = tuple(met)
    stack = _walks.get(walk)
    # A long walk may have passed frames that are here to stay, such as those of a new epoch's loop.
    if stack is None or (len(walk) > 2 * LONG_WALK and next(_long_walks) % RENEW_EVERY == 0):
        if len(_walks) >= MOST_PATHS:
            _walks.clear()
            _stacks.clear()
        stack = _walks[walk] = _leave_notes(list(itertools.islice(stacks.walk(innermost), len(walk) // 2)))
    return stack


def _leave_notes(frames: list[FrameType]) -> _Callers:
    note = frames[-1].f_trace
    outer = note if isinstance(note, _Callers) else _OUTERMOST
    for frame in reversed(frames):
        if frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = outer
        key = (outer, id(frame.f_code), frame.f_lasti)
        outer = _stacks.get(key) or _stacks.setdefault(key, _Callers(frame.f_code, outer))
    return outer
