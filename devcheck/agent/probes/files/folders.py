"""A program's own checks for a file or folder, and the folders that it makes because one was missing."""

from __future__ import annotations

import dis
import os
import pathlib
import stat
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ....frameworks.ownership import USER
from ....protocol.values import Stack
from ... import stacks
from ...call_sites import branches
from ...patching import before, wrap
from ...writing.journal import contained
from . import accesses, guards


class _Check(NamedTuple):
    path: str
    frame: int  # its id
    tests: int  # that lead to it
    frames: Stack


class _Latest(threading.local):
    failed: _Check | None = None


_latest = _Latest()


def install() -> None:
    for name in ("exists", "isdir", "isfile"):
        wrap(os.path, name, _check)
    for name in ("exists", "is_dir", "is_file"):
        wrap(pathlib.Path, name, _check)
    before(os, "makedirs", lambda name, mode=0, exist_ok=False: _making(name, exist_ok))
    before(pathlib.Path, "mkdir", lambda path, mode=0, parents=False, exist_ok=False: _making(path, exist_ok))
    supports_dir_fd = os.mkdir in os.supports_dir_fd
    before(os, "mkdir", lambda path, *_, **__: _making(path))
    os.supports_dir_fd.update([os.mkdir] * supports_dir_fd)


def _check(original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    is_there = original(*args, **kwargs)
    if accesses.is_recording and args:
        _checked(args[0], is_there)
    return is_there


@contained
def _checked(file: Any, is_there: bool) -> None:
    if not (path := accesses.path_of(file)):
        return
    caller = stacks.nearest_foreign(sys._getframe())
    status = accesses.status_of(path) if is_there else None
    is_file = status is not None and not stat.S_ISDIR(status.st_mode)
    if status and is_file and accesses.is_new(status):
        guards.found(path)
    if not is_file and stacks.owner(caller) == USER:
        accesses.notice(path, "check")
        if not is_there:
            _latest.failed = _Check(path, id(caller), len(branches.taken([caller])), (stacks.describe(caller),))


def _making(file: Any, may_exist: Any = False) -> None:
    """Only where every rank that finds it missing would make it, and an error would not be caught."""
    caller, check = stacks.nearest_foreign(sys._getframe()), _latest.failed
    if not may_exist and check and (check.path, check.frame) == (accesses.path_of(file), id(caller)):
        _latest.failed = None
        if len(branches.taken([caller])) == check.tests + 1 and not _may_catch(caller):
            accesses.notice(file, "make", check.frames)


def _may_catch(frame: FrameType) -> bool:
    handlers = getattr(dis.Bytecode(frame.f_code), "exception_entries", None)  # from Python 3.11 on
    return handlers is None or any(each.start <= frame.f_lasti < each.end for each in handlers)
