"""Records a few accesses of each file that another rank may be using too."""

from __future__ import annotations

import collections
import os
import stat
import sys
import time
from typing import Any

from ....protocol.races import Access, FileRecord
from ....protocol.values import Stack
from ... import hooks, stacks
from ...threads import process
from ...writing.journal import contained, journal
from . import guards

MOST_OF_EACH = 4  # accesses of one kind to one file
MOST_BY_LINE, MOST_IN_ALL = 16, 512
MOST_OLD_READS = 64  # of files from before the job, as a data set has millions
_NO_DATA = ("/proc/", "/sys/", "/dev/null", "/dev/tty", "/dev/pts/", "/dev/std", "/dev/fd/", "/etc/", "/usr/")

is_recording: list[bool] = []  # false in a loader's workers
_began = [0.0]
_counts: collections.Counter[object] = collections.Counter()
_unfilled: list[FileRecord] = []  # writes whose files are still empty, as those of markers and locks stay
os.register_at_fork(after_in_child=is_recording.clear)
os.register_at_fork(after_in_child=_unfilled.clear)


def install() -> None:
    _begin()
    hooks.joining.append(_begin)
    hooks.each_second.append(lambda _: _record_filled())
    hooks.monitor_stopped.append(_record_filled)


def _begin() -> None:
    is_recording[:] = [True]
    _began[0] = _began[0] or time.time() - 1  # a file's time comes from a coarser clock


def path_of(file: Any) -> str | None:
    """Asking an object of the user's for its path would run their code."""
    is_plain = type(file) in (str, bytes) or type(file).__module__.partition(".")[0] == "pathlib"
    return os.fsdecode(file) if is_plain else None


def is_new(status: os.stat_result) -> bool:
    return status.st_mtime >= _began[0]


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


@contained
def notice(file: Any, access: Access, checked_at: Stack = ()) -> None:
    if not is_recording or _counts[None] >= MOST_IN_ALL or not (path := path_of(file)):
        return
    if path.startswith(_NO_DATA) or path.endswith((".py", ".pyc")) or "-packages/" in path or path in sys.path:
        return
    status = status_of(path)
    if status and access in ("read", "write") and not stat.S_ISREG(status.st_mode):
        return
    is_old = access == "read" and status is not None and not is_new(status)
    if (is_old and _counts["old"] >= MOST_OLD_READS) or guards.is_guarded(path):
        return
    _counts["old"] += is_old
    line = stacks.describe(stacks.nearest_user(sys._getframe()))
    if _counts[line, access] >= MOST_BY_LINE or not (path := _resolved(path)) or _counts[path, access] >= MOST_OF_EACH:
        return
    _counts.update([None, (line, access), (path, access)])
    record = FileRecord(path, access, process.operations, stacks.user_stack(), checked_at)
    if access == "write":
        _unfilled.append(record)
    else:
        journal.write(record)


def _resolved(path: str) -> str:
    try:
        return os.path.realpath(path)
    except (OSError, ValueError):  # the working folder has vanished, or the call is about to be refused
        return ""


def _record_filled() -> None:
    for record in list(_unfilled):
        status = status_of(record.path)
        # One that is gone was renamed, unless its folder is missing too and it was never opened.
        if status.st_size if status else status_of(os.path.dirname(record.path)):
            _unfilled.remove(record)
            journal.write(record)
