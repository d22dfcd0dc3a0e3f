"""Telling the user's frames from those of libraries."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Optional

USER, PACKAGE, LIBRARY, OWN = range(4)
MOST_FRAMES = 40
_IS_FUNCTION = 1  # `inspect.CO_OPTIMIZED`

# Libraries wherever they are installed, a checkout included.
FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}
FRAMEWORKS |= {"accelerate", "transformers", "deepspeed", "numpy", "devcheck", "tqdm", "_pytest", "pluggy"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDERS = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in ("agent", "virtual"))

Frame = tuple[str, int, str]  # file, line, function
Position = tuple[FrameType, Optional[int]]  # the line is None for the one that the frame is at
_owners: dict[str, int] = {}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def owner(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    if file.startswith("<") and file != "<string>" and file != "<stdin>":
        return LIBRARY
    found = _owners.get(file)
    if found is None:
        found = _classify(file, module_of(frame))
        if file != "<string>":
            _owners[file] = found
    return found


def is_users_file(file: str) -> bool:
    return _owners.get(file, _classify(file, "")) == USER and not file.startswith(_OWN_FOLDERS)


def _classify(file: str, module: str) -> int:
    package = module.partition(".")[0]
    if package == "_devcheck":
        return OWN
    if file == "<string>":  # `python -c`, but also generated code and multiprocessing's one-line bootstrap
        return USER if module == "__main__" and "multiprocessing" not in " ".join(_program()) else LIBRARY
    if module in ("__main__", "__mp_main__"):
        return LIBRARY if file.endswith(os.path.join("devcheck", "supervisor", "fork_server.py")) else USER
    if package in FRAMEWORKS:
        return LIBRARY
    if "site-packages" in file or "dist-packages" in file:
        main_package = getattr(sys.modules.get("__main__"), "__package__", None) or ""
        return USER if package and package == main_package.partition(".")[0] else PACKAGE
    return LIBRARY if file.startswith(_STANDARD_LIBRARY) else USER


def _program() -> list[str]:
    return getattr(sys, "orig_argv", [])


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def describe(frame: FrameType, line: int | None = None) -> Frame:
    file = frame.f_code.co_filename
    with contextlib.suppress(FileNotFoundError):  # the working folder has vanished
        file = file if file.startswith("<") else os.path.abspath(file)
    return file, line or frame.f_lineno or 0, frame.f_code.co_name


def users_among(positions: Iterable[Position]) -> list[Position]:
    """The user's frames, innermost first. Without any, those of the nearest thing to the user's code."""
    ranked = [(owner(frame), frame, line) for frame, line in positions]
    best = min((rank for rank, _, _ in ranked if rank != OWN), default=USER)
    return [(frame, line) for rank, frame, line in ranked if rank == best][:MOST_FRAMES]


def user_frames(positions: Iterable[Position]) -> list[Frame]:
    return [describe(frame, line) for frame, line in users_among(positions)]


def user_stack(frame: FrameType | None = None) -> list[Frame]:
    return user_frames((each, None) for each in walk(frame or sys._getframe()))


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the variables of a frame that is not running.

    Up to Python 3.12, reading `f_locals` leaves another copy on the frame, which outlives a `del`. It is also the
    dictionary that `locals()` has given the program, and that a debugger writes back.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & _IS_FUNCTION:
        return dict(frame.f_locals)
    if "locals" in code.co_names or "vars" in code.co_names:
        return {}
    left_on_frame = frame.f_locals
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
