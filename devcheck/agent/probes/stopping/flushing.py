"""A rank that is proved stuck is killed, and what it has printed or written must not die with it."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import sys
from typing import Any

from ....protocol.processes import FlushingRecord
from ....protocol.state import State
from ... import hooks
from ...writing.journal import journal

_has_flushed: list[bool] = []


def install() -> None:
    hooks.wait_began.append(_flush_output)
    hooks.describe_state.append(_flush_if_asked)


def _flush_output() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.__stdout__.flush()  # type: ignore[union-attr]


def _flush_if_asked(state: State, _: object) -> None:
    if state.still_s and not _has_flushed and journal.is_asked_to_flush():
        _has_flushed.append(True)
        _flush_files()
    state.has_flushed = bool(_has_flushed)


def _flush_files() -> None:
    objects = gc.get_objects()
    handlers = [each for each in objects if issubclass(type(each), logging.Handler)]
    files = [each for each in objects if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)]
    del objects
    journal.write(FlushingRecord())
    for each in [*handlers, *sorted(filter(_is_writable, files), key=_may_block)]:
        with contextlib.suppress(Exception):
            each.flush()


def _is_writable(file: Any) -> bool:
    with contextlib.suppress(Exception):  # it may be closed, or have no descriptor
        return file.fileno() >= 0 and file.writable()
    return False


def _may_block(file: Any) -> bool:
    return not os.path.isfile(f"/proc/self/fd/{file.fileno()}")
