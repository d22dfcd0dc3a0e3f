"""A rank that is proved stuck is killed, and what it has printed or written must not die with it."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys


def flush_output() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.__stdout__.flush()  # type: ignore[union-attr]


def flush_files() -> None:
    files = [
        each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    ]
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(f"/proc/self/fd/{file.fileno()}") and file.writable():  # a pipe may block
                file.flush()
