"""Reading live frames."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Optional

from ..frameworks.ownership import LIBRARY, OWN, USER, owner_of
from ..protocol.values import Frame, Stack

MOST_FRAMES = 40
_CALLER = operator.attrgetter("f_back")
_IS_FUNCTION = 1  # `inspect.CO_OPTIMIZED`

Position = tuple[FrameType, Optional[int]]  # the line is None for the one that the frame is at
_owners: dict[str, int] = {}
# Met on a stack since probes/process/code.py last looked.
new_files: set[str] = set()
new_packages: set[str] = set()


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def owner(frame: FrameType) -> int:
    """One of those in frameworks/ownership.py."""
    file = frame.f_code.co_filename
    found = _owners.get(file)
    if found is not None:
        return found
    if file.startswith("<"):  # `python -c` and stdin, but also generated code and multiprocessing's one-line bootstrap
        if file.startswith("<ipython-input-"):
            new_files.add(file)
            return _owners.setdefault(file, USER)
        is_program = file in ("<string>", "<stdin>") and module_of(frame) == "__main__"
        return USER if is_program and "multiprocessing" not in " ".join(getattr(sys, "orig_argv", [])) else LIBRARY
    main_package = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    found = _owners[file] = owner_of(file, module_of(frame), main_package.partition(".")[0])
    if found == USER:
        new_files.add(file)
    elif found != OWN and "-packages/" in file:
        new_packages.add(module_of(frame).partition(".")[0])
    return found


def is_users_file(file: str) -> bool:
    return _owners.get(file, owner_of(file)) == USER


def _without_collecting(read: Callable[..., Any], *args: Any) -> Any:
    """Read another thread's frames.

    Python 3.11 may collect garbage in the middle of that. A finalizer then lets the other thread run and leave the
    frame, and the process crashes. No bytecode runs between these steps, so no thread sees the collector off.
    """
    if sys.version_info[:2] != (3, 11):
        return read(*args)
    was_on: list[bool] = []
    pause = map(was_on.append, map(operator.call, [gc.isenabled])), map(operator.call, [gc.disable])
    resume = map(operator.call, itertools.compress([gc.enable], was_on))
    return list(itertools.chain(*pause, itertools.starmap(read, [args]), resume))[2]


def of_threads() -> dict[int, FrameType]:
    """The innermost frame of each."""
    return _without_collecting(sys._current_frames)


def locals_of(frame: FrameType) -> Any:
    return _without_collecting(getattr, frame, "f_locals")


def walk(frame: FrameType | None) -> list[FrameType]:
    """The frame and its callers."""
    frames = [frame] if frame else []
    _without_collecting(frames.extend, filter(None, map(_CALLER, frames)))  # which goes on over what it has added
    return frames


def nearest_foreign(frame: FrameType) -> FrameType:
    """Of the calling thread's frames, the first that is not the agent's."""
    while frame.f_back and owner(frame) == OWN:
        frame = frame.f_back
    return frame


def nearest_user(frame: FrameType) -> FrameType:
    """Of the calling thread's frames; the outermost if none is the user's."""
    while frame.f_back and owner(frame) != USER:
        frame = frame.f_back
    return frame


def describe(frame: FrameType, line: int | None = None) -> Frame:
    file = frame.f_code.co_filename
    with contextlib.suppress(FileNotFoundError):  # the working folder has vanished
        file = file if file.startswith("<") else os.path.abspath(file)
    return Frame(file, line or frame.f_lineno or 0, frame.f_code.co_name)


def users_among(positions: Iterable[Position]) -> list[Position]:
    """The user's frames, innermost first. Without any, those of the nearest thing to the user's code."""
    ranked = [(owner(frame), frame, line) for frame, line in positions]
    best = min((rank for rank, _, _ in ranked if rank != OWN), default=USER)
    return [(frame, line) for rank, frame, line in ranked if rank == best][:MOST_FRAMES]


def user_frames(positions: Iterable[Position]) -> Stack:
    return tuple(describe(frame, line) for frame, line in users_among(positions))


def user_stack(frame: FrameType | None = None) -> Stack:
    return user_frames((each, None) for each in walk(frame or sys._getframe()))


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the variables of a frame that is not running.

    Up to Python 3.12, reading `f_locals` leaves another copy on the frame, which outlives a `del`. It is also the
    dictionary that `locals()` has given the program, and that a debugger writes back.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & _IS_FUNCTION:
        return dict(locals_of(frame))
    if "locals" in code.co_names or "vars" in code.co_names:
        return {}
    left_on_frame = locals_of(frame)
    found = dict(left_on_frame)
    if sys.gettrace() is None and sys.getprofile() is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left_on_frame.pop(name, None)
    return found


def function_name(frame: FrameType) -> str:
    """`Class.method` as the caller knows it, or `function`."""
    code = frame.f_code
    if code.co_argcount and code.co_varnames[0] == "self" and "self" in (found := variables(frame)):
        kind = type(found["self"]).__name__
        method = "forward" if code.co_name == "_wrapped_call_impl" else code.co_name
        return kind if method in ("__init__", "__call__") else f"{kind}.{method}"
    return code.co_name
