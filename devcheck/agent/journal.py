"""This process's record file: JSON lines, each written before the event it describes. See diagnosis/records.py."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from . import identity

T = TypeVar("T")

# What launchers tell a rank about its place. No other variable is recorded.
SEAT_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "DEVCHECK_ROUND",
)
NOT_OPENED, LOST = -1, -2


class Journal:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset_in_child)

    def _reset(self) -> None:
        self.descriptor = NOT_OPENED
        self._state_file = NOT_OPENED
        self.stem = ""
        self._started = time.monotonic()
        self._writing = threading.RLock()
        self.deferred: list[bytes] = []  # the monitor writes these at its next tick
        self.may_defer = False

    def _reset_in_child(self) -> None:
        for descriptor in (self.descriptor, self._state_file):
            with contextlib.suppress(OSError):
                os.close(descriptor)
        self._reset()

    @property
    def is_open(self) -> bool:
        return self.descriptor >= 0

    def open(self) -> None:
        with self._writing:
            if self.descriptor != NOT_OPENED:
                return
            self.stem = os.path.join(os.environ.get("DEVCHECK_RECORDS", _FOLDER), f"{os.getpid()}-{time.time_ns()}")
            try:
                self.descriptor = os.open(self.stem + ".jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            except OSError:
                self.descriptor = LOST
                return
            self.write(
                "process",
                pid=os.getpid(),
                started=self._started,
                parent=os.getppid(),
                identity=identity.of_process(os.getpid()),
                program=list(getattr(sys, "orig_argv", getattr(sys, "argv", [])))[1:],
                python=sys.version.split()[0],
                seat={name: os.environ[name] for name in SEAT_VARIABLES if name in os.environ},
            )
            for where, text in _faults.items():  # of a parent that has forked, too
                self.write("fault", where=where, traceback=text)

    def write(self, kind: str, /, **fields: Any) -> None:
        self.append(encode({"record": kind, **fields}) + b"\n")

    def append(self, line: bytes = b"") -> None:
        """Write it now, after those that were deferred."""
        if self.descriptor == NOT_OPENED:
            self.open()
        with self._writing:
            deferred = self.deferred[:]
            del self.deferred[: len(deferred)]
            if (line or deferred) and self.descriptor != LOST:
                self._write(b"".join(deferred) + line)

    def _write(self, line: bytes) -> None:
        try:
            complete = os.write(self.descriptor, line) == len(line)
        except OSError as error:
            if raised_by_signal_handler(error):  # a TimeoutError is an OSError
                raise
            complete = False
        if not complete:
            self.give_up()

    def give_up(self) -> None:
        """Records with a gap would prove false things. A rename says so even on a full disk."""
        self.descriptor = LOST
        with contextlib.suppress(OSError):
            os.rename(self.stem + ".jsonl", self.stem + ".lost")

    def publish(self, state: dict[str, Any]) -> None:
        """Overwrite the file that says what the process is doing now. A checksum tells a reader that it is whole.

        A rename would go to the server of a shared folder each time, where a write stays in this node's cache.
        """
        with contextlib.suppress(OSError):  # a state that stays old proves nothing
            if self._state_file == NOT_OPENED:
                self._state_file = os.open(self.stem + ".now", os.O_WRONLY | os.O_CREAT, 0o600)
            content = encode(state)
            os.pwrite(self._state_file, b"%08x%s\n" % (zlib.crc32(content), content), 0)

    def sync(self) -> None:
        """For a devcheck that reads from another node."""
        for descriptor in (self.descriptor, self._state_file):
            with contextlib.suppress(OSError):
                os.fsync(descriptor)


def encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "replace")


_FOLDER = os.environ.get("DEVCHECK_RECORDS", "")
journal = Journal()
_faults: dict[str, str] = {}


def report_fault(where: str) -> None:
    if where not in _faults:
        journal.open()
        _faults[where] = traceback.format_exc()
        journal.write("fault", where=where, traceback=_faults[where])


def contained(function: Callable[..., T]) -> Callable[..., T | None]:
    """A fault in the agent goes into the records and never into the job."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            report_fault(function.__name__)
            return None

    return run


def raised_by_signal_handler(error: Exception) -> bool:
    """A handler of the user's can run, and raise, in the middle of the agent's code."""
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
