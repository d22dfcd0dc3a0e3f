"""Telling the user's frames from those of libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

USER, PACKAGE, LIBRARY, OWN = range(4)
MOST_FRAMES = 40

# Libraries wherever they are installed, a checkout included.
FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}
FRAMEWORKS |= {"accelerate", "transformers", "deepspeed", "numpy", "devcheck", "tqdm", "_pytest", "pluggy"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN_FOLDERS = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in ("agent", "virtual"))

Frame = tuple[str, int, str]  # file, line, function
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
    return (file if file.startswith("<") else os.path.abspath(file), line or frame.f_lineno or 0, frame.f_code.co_name)


def user_frames(positions: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    """The user's frames, innermost first. Without any, those of the nearest thing to the user's code."""
    ranked = [(owner(frame), frame, line) for frame, line in positions]
    best = min((rank for rank, _, _ in ranked if rank != OWN), default=USER)
    return [describe(frame, line) for rank, frame, line in ranked if rank == best][:MOST_FRAMES]


def user_stack(frame: FrameType | None = None) -> list[Frame]:
    return user_frames((each, None) for each in walk(frame or sys._getframe()))


def function_name(frame: FrameType) -> str:
    """`Class.method` as the caller knows it, or `function`."""
    code = frame.f_code
    if code.co_argcount and code.co_varnames[0] == "self" and "self" in frame.f_locals:
        kind = type(frame.f_locals["self"]).__name__
        method = "forward" if code.co_name == "_wrapped_call_impl" else code.co_name
        return kind if method in ("__init__", "__call__") else f"{kind}.{method}"
    return code.co_name
