"""The calls that open a file to read or to overwrite it. An audit hook would slow every `id()` in the job."""

from __future__ import annotations

import builtins
import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import torch

from ... import patching
from ...patching import after_import, before, hide_own_frames
from . import accesses

ATOMIC_SAFETENSORS = (0, 8)  # from this release on, it writes another file and renames that


class _Open:
    """Not a function, as that would become a method where a class holds it."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)
        self.__module__ = "builtins"  # where pickle finds it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        # Appending, updating and creating exclusively are how ranks share a file on purpose.
        if not patching.is_traced() and type(mode) is str and ("w" in mode or ("r" in mode and "+" not in mode)):
            accesses.notice(args[0] if args else kwargs.get("file"), "write" if "w" in mode else "read")
        try:
            return self._original(*args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def __reduce__(self) -> str:
        return "open"


def install() -> None:
    shared = io.open is builtins.open
    builtins.open = _Open(builtins.open)
    io.open = builtins.open if shared else _Open(io.open)
    # These write from native code.
    before(torch.serialization._open_zipfile_writer_file, "__init__", lambda _, name: accesses.notice(name, "write"))
    after_import("safetensors.torch", _watch_safetensors)


def _watch_safetensors(module: Any) -> None:
    before(module, "safe_open", lambda filename, *_, **__: accesses.notice(filename, "read"))
    if tuple(map(int, sys.modules["safetensors"].__version__.split(".")[:2])) < ATOMIC_SAFETENSORS:
        before(module, "serialize_file", lambda _, filename, *__, **___: accesses.notice(filename, "write"))
