"""This process's record file: JSON lines, each written before the event it describes."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from ...protocol import encoding, environment, files, identity
from ...protocol.encoding import Record
from ...protocol.processes import FaultRecord, NextRecord, ProcessRecord, ResumeRecord
from ...protocol.state import State
from .descriptors import OwnFile
from .segments import Segments

T = TypeVar("T")

MOST_LASTING = 32  # records of each kind


class Journal:
    def __init__(self) -> None:
        # Each gives the records that a reader needs to begin at a new segment.
        self.restaters: list[Callable[[], list[Record]]] = []
        self._reset()
        os.register_at_fork(after_in_child=self._reset_in_child)

    def _reset(self) -> None:
        self.stem = ""  # empty until it is opened
        self._segments: Segments | None = None  # None again once records are lost
        self._state_file: OwnFile | None = None
        self._header = b""
        self._lasting: dict[str, collections.deque[Record]] = {}
        self._started = time.monotonic()
        self._writing = threading.RLock()
        self.deferred: list[bytes] = []  # the monitor writes these at its next tick
        self.may_defer = False

    def _reset_in_child(self) -> None:
        for file in self._files():
            file.close()
        self._reset()

    def _files(self) -> list[OwnFile]:
        return [file for file in (self._segments and self._segments.file, self._state_file) if file]

    @property
    def is_open(self) -> bool:
        return self._segments is not None

    def open(self) -> None:
        with self._writing:
            if self.stem:
                return
            self.stem = os.path.join(os.environ.get(environment.RECORDS, _FOLDER), f"{os.getpid()}-{time.time_ns()}")
            try:
                self._segments = Segments(self.stem)
            except OSError:
                return
            header = ProcessRecord(
                pid=os.getpid(),
                started=self._started,
                parent=os.getppid(),
                identity=identity.of_process(os.getpid()),
                program=list(getattr(sys, "orig_argv", getattr(sys, "argv", [])))[1:],
                python=sys.version.split()[0],
                environment={name: os.environ[name] for name in environment.RECORDED if name in os.environ},
                version=encoding.VERSION,
            )
            self._header = encoding.line(header)
            self.append(self._header)
            for where, text in _faults.items():  # of a parent that has forked, too
                self.write(FaultRecord(where, text))

    def write(self, record: Record) -> None:
        if record.is_lasting:
            self._lasting.setdefault(record.kind, collections.deque(maxlen=MOST_LASTING)).append(record)
        self.append(encoding.line(record))

    def append(self, line: bytes = b"") -> None:
        """Write it now, after those that were deferred."""
        if not self.stem:
            self.open()
        with self._writing:
            deferred = self.deferred[:]
            del self.deferred[: len(deferred)]
            if (line or deferred) and self._segments:
                try:
                    self._segments.write(b"".join(deferred) + line)
                except OSError as error:
                    self._give_up(error)

    def is_full(self) -> bool:
        segments = self._segments
        return bool(segments and segments.is_full())

    def start_segment(self, operations: int) -> None:
        """No operation may be issued meanwhile."""
        with self._writing:
            self.append()
            known = [record for restate in self.restaters for record in restate()]
            known += [record for records in list(self._lasting.values()) for record in list(records)]
            preamble = self._header + encoding.line(ResumeRecord(operations, known))
            try:
                if self._segments:
                    self._segments.start_next(preamble, encoding.line(NextRecord()))
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """Records with a gap would prove false things."""
        if raised_by_signal_handler(error):  # a TimeoutError is an OSError
            raise error
        segments, self._segments = self._segments, None
        if segments:
            segments.discard(kept_bytes=len(self._header))

    def publish(self, state: State) -> None:
        """Overwrite the file that says what the process is doing now.

        A rename would go to the server of a shared folder each time, where a write stays in this node's cache.
        """
        with contextlib.suppress(OSError):  # a state that stays old proves nothing
            self._state_file = self._state_file or OwnFile(self.stem + files.STATE)
            os.pwrite(self._state_file.fileno(), files.with_checksum(encoding.encode(state)), 0)

    def is_asked_to_flush(self) -> bool:
        """The request is in a file that is open already, as looking for a name would cost a shared folder more."""
        return bool(self._byte_at(files.REQUEST_AT))

    def release_requests(self) -> int:
        return self._byte_at(files.RELEASE_AT)

    def _byte_at(self, offset: int) -> int:
        with contextlib.suppress(OSError):
            return sum(os.pread(self._state_file.fileno(), 1, offset)) if self._state_file else 0
        return 0

    def sync(self) -> None:
        """For a devcheck that reads from another node."""
        for file in self._files():
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())


_FOLDER = os.environ.get(environment.RECORDS, "")
journal = Journal()
_faults: dict[str, str] = {}


def report_fault(where: str) -> None:
    if where not in _faults:
        journal.open()
        _faults[where] = traceback.format_exc()
        journal.write(FaultRecord(where, _faults[where]))


def contained(function: Callable[..., T]) -> Callable[..., T | None]:
    """A fault in the agent goes into the records and never into the job."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            report_fault(getattr(function, "__name__", "a hook"))
            return None

    return run


def raised_by_signal_handler(error: Exception) -> bool:
    """A handler of the user's can run, and raise, in the middle of the agent's code."""
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
