"""What a process learns of its children, and how long it is prepared to wait for them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from ....protocol.encoding import Record
from ....protocol.processes import DeadlineRecord, EndedRecord, KilledRecord, RelayedRecord
from ... import monitor
from ...patching import after_import, before, wrap
from ...writing.journal import contained, journal

# A program that catches one of these knows that a child has failed.
_RELAYING = {
    "subprocess": ["CalledProcessError"],
    "torch.multiprocessing.spawn": ["ProcessRaisedException", "ProcessExitedException"],
    "torch.distributed.elastic.multiprocessing.errors": ["ChildFailedError"],
}

_SIGKILL = 9  # importing `signal` would slow the start of every Python
_timeouts: dict[int, float] = {}  # the last that was recorded, by PID


def install() -> None:
    wrap(os, "waitpid", _waitpid)
    for name in ("kill", "killpg"):
        before(os, name, _signalling)
    after_import("subprocess", _watch_subprocess)
    after_import("multiprocessing.process", lambda module: before(module.BaseProcess, "join", _joining))
    after_import("torch.multiprocessing.spawn", lambda module: before(module.ProcessContext, "join", _joining_all))
    for name in _RELAYING:
        after_import(name, _watch_relaying)


def _write(record: Record) -> None:
    journal.write(record)
    monitor.start_segment_if_full()  # a process without torch has no monitor to do it


def _waitpid(original: Callable[..., tuple[int, int]], /, *args: Any) -> tuple[int, int]:
    pid, status = original(*args)
    if pid and (status or journal.is_open):  # only a parent learns how its child ended
        _ended(pid, status)
    return pid, status


@contained
def _ended(pid: int, status: int) -> None:
    _timeouts.pop(pid, None)
    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
        _write(EndedRecord(pid, time.monotonic(), os.waitstatus_to_exitcode(status)))


def _signalling(pid: Any, number: Any, /) -> None:
    if journal.is_open and type(pid) is int and pid != os.getpid() and isinstance(number, int) and number == _SIGKILL:
        _write(KilledRecord(pid))


def _watch_relaying(module: Any) -> None:
    for name in _RELAYING[module.__name__]:
        before(getattr(module, name), "__init__", lambda *_, **__: _write(RelayedRecord(time.monotonic())))


def _watch_subprocess(module: Any) -> None:
    before(module.Popen, "wait", lambda child, timeout=None: _record_timeout(child.pid, timeout))
    before(module.Popen, "communicate", lambda child, input=None, timeout=None: _record_timeout(child.pid, timeout))


def _joining(child: Any, timeout: Any = None) -> None:
    _record_timeout(getattr(child._popen, "pid", None), timeout)


def _joining_all(context: Any, timeout: Any = None, *_: Any, **__: Any) -> None:
    for child in context.processes:
        _joining(child, timeout)


def _record_timeout(pid: int | None, timeout: Any) -> None:
    if pid and type(timeout) in (int, float) and timeout > 0 and pid not in _timeouts:
        _timeouts[pid] = timeout
        _write(DeadlineRecord(pid, min(timeout, 1e9)))
