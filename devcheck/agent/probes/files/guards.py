"""What may order two ranks besides a collective: a lock, a marker file, a store, a queue or an event."""

from __future__ import annotations

import fcntl
import io
import os
import sys
from typing import Any

import torch.distributed as dist

from ... import objects, stacks
from ...patching import after_import, before
from ...threads import process

_WAITS = {
    "multiprocessing.synchronize": ["SemLock.__enter__", "Event.wait", "Event.is_set", "Barrier.wait"],
    "multiprocessing.queues": ["Queue.get", "SimpleQueue.get"],
    "multiprocessing.connection": ["Connection.recv", "Connection.recv_bytes"],
    "multiprocessing.managers": ["BaseProxy._callmethod"],
    "torch.distributed.rpc.api": ["_invoke_rpc", "_barrier"],
    "filelock": ["SoftFileLock._acquire"],
}
# These wait for a loader's workers, or on behalf of one of the calls above.
_NOT_FOR_RANKS = ("torch.utils.data", "multiprocessing.queues", "multiprocessing.synchronize", "tqdm")

_signalled_at = [-1]  # the count of operations when this process last heard from another
_markers: list[tuple[int, str]] = []  # the latest, each with that count
_locks: dict[int, os.stat_result] = {}  # by descriptor


def install() -> None:
    for name in ("flock", "lockf"):
        before(fcntl, name, _locking)
    for store in (dist.TCPStore, dist.FileStore, dist.PrefixStore):
        for name in ("get", "wait", "check", "add"):
            before(store, name, _waiting)
    for module in _WAITS:
        after_import(module, _watch_waits)


def _watch_waits(module: Any) -> None:
    for path in _WAITS[module.__name__]:
        owner, _, name = path.rpartition(".")
        before(getattr(module, owner, None) if owner else module, name, _waiting)


def _waiting(*_: Any, **__: Any) -> None:
    caller = stacks.nearest_foreign(sys._getframe())
    if not stacks.module_of(caller).startswith(_NOT_FOR_RANKS):
        signal()


def signal() -> None:
    _signalled_at[0] = process.operations


def found(path: str) -> None:
    """A file that has appeared during the job may be a marker for others. It says nothing of its own content."""
    if _markers and _markers[0][0] != process.operations:
        _markers.clear()
    _markers[:] = [(process.operations, path), *(each for each in _markers if each[1] != path)][:2]


def _locking(file: Any, operation: int, /, *_: Any) -> None:
    signal()
    descriptor = file.fileno() if objects.is_a(file, io.IOBase) and not file.closed else file
    if type(descriptor) is not int:
        return
    _locks.pop(descriptor, None)
    if not operation & fcntl.LOCK_UN and (status := _status(descriptor)):
        _locks[descriptor] = status


def _status(descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(descriptor)
    except OSError:
        return None


def is_guarded(path: str) -> bool:
    """Whether something of this kind has happened since the last collective, or a lock is held."""
    for descriptor, locked in list(_locks.items()):
        if not ((status := _status(descriptor)) and os.path.samestat(status, locked)):
            _locks.pop(descriptor, None)  # closing a file unlocks it
    is_marked = any(count == process.operations and marker != path for count, marker in _markers)
    return is_marked or bool(_locks) or _signalled_at[0] == process.operations
