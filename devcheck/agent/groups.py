"""Process groups: joining the job, creating a group and leaving it."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

from ..protocol import environment
from ..protocol.collectives import (
    CONNECTING,
    MEETING,
    SPLITTING,
    CreationRecord,
    GroupRecord,
    JoinedRecord,
    LeaveRecord,
    SequenceRecord,
    UnwatchedRecord,
    WorldRecord,
)
from ..protocol.encoding import Record
from ..protocol.state import State
from ..protocol.values import OpId
from . import enrolment, failures, hooks, stacks, threads
from .call_sites import paths
from .devices import has_nccl
from .patching import before, named_arguments, release, wrap
from .writing.journal import contained, journal

WATCHED_BACKENDS = ("gloo", "nccl", "nccl2", "nccl-lazy", "nccl-legacy", "undefined")


class SequenceCounter:
    """Numbers the operations that pair up with other ranks' in the order of their issue."""

    def __init__(self, record: SequenceRecord) -> None:
        self.record, self.id, self.count = record, record.id, 0


class Group:
    def __init__(self, name: str, members: list[int], backend: str, timeout: Any, is_split: bool = False) -> None:
        self.id, self.name, self.members, self.backend = next(_ids), "0" if name == "world" else name, members, backend
        self.sequences: dict[tuple, SequenceCounter] = {}
        self.repeats: dict[tuple, Any] = {}  # see methods.py
        self.is_connected = self.serialises_messages = False
        self.engine = ""  # torch's name for the code behind `nccl`: "nccl", or "nccl2" as from torch 2.15 on
        # TORCH_DISTRIBUTED_DEBUG=DETAIL: each collective first waits for all members, to compare their calls.
        self.compares_calls = _c10d.get_debug_level() == _c10d.DebugLevel.DETAIL
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else None
        listed = [] if name == "world" else members  # or the records would grow with the square of the ranks
        self.record = GroupRecord(self.id, name, tuple(listed), backend, seconds, is_split)
        journal.write(self.record)

    @contained
    def adopt(self, process_group: Any) -> None:
        """Only once torch has made the group is it known whether that is bound to a GPU."""
        for prepare in hooks.group_made:
            prepare(process_group)
        known[id(process_group)] = self
        if has_nccl(self.backend) and (backend := _nccl_of(process_group)) is not None:
            is_bound, self.engine = process_group.bound_device_id is not None, backend.name()
            # Otherwise it connects at its first use.
            self.is_connected = is_bound and not getattr(getattr(backend, "options", None), "lazy_init", False)
            # Otherwise each pair has a communicator of its own for the messages that are not batched.
            self.serialises_messages = is_bound and release() >= (2, 8) and "nccl-lazy" not in self.backend

    def restate(self) -> list[Record]:
        counts = [dataclasses.replace(each.record, count=each.count) for each in list(self.sequences.values())]
        return [self.record, *counts]

    def sequence(
        self, operation: str = "", peer: int | None = None, tag: int = 0, on_stream: bool = False
    ) -> SequenceCounter:
        """The arguments are those of a `SequenceRecord`."""
        key = (operation, peer, tag, on_stream)
        if key not in self.sequences:
            self.sequences[key] = SequenceCounter(SequenceRecord(next(_ids), self.id, 0, *key))
        return self.sequences[key]

    @property
    def collectives(self) -> int:
        """Issued so far."""
        return sum(each.count for each in list(self.sequences.values()) if not each.record.operation)

    def record_creation(self, operation: str, step: int = MEETING) -> OpId:
        sequence = self.sequence("creation", tag=step)
        call_site = paths.describe_here()
        with threads.process.issuing:
            journal.write(CreationRecord(self.id, sequence.id, operation, call_site, step))
            threads.process.operations += 1
            sequence.count += 1
            return sequence.id, sequence.count - 1

    def record_connection(self) -> list[OpId]:
        """NCCL makes a group's communicator with all of its members, even for a batch that two of them send."""
        self.is_connected = True
        return [self.record_creation("connect", CONNECTING)]


def _nccl_of(process_group: Any) -> Any:
    gpu = next((each for each in process_group._device_types if each.type == "cuda"), None)
    backend = gpu and process_group._get_backend(gpu)
    return getattr(backend, "wrapped_pg", backend)


_ids = itertools.count()
known: dict[int, Group] = {}  # by id() of the ProcessGroup, which torch keeps alive until it is destroyed
_joined: list[Group] = []  # the default group, from the call of init_process_group on
_world: list[Record] = []  # the records of its joining
_unwatched: set[str] = set()
_c10d: Any = None


def install(c10d: Any) -> None:
    global _c10d
    _c10d = c10d
    wrap(c10d, "init_process_group", _init_process_group)
    wrap(c10d, "_new_process_group_helper", _new_process_group)
    wrap(c10d, "split_group", _split_group)
    before(c10d, "destroy_process_group", _leave)
    before(c10d, "_abort_process_group", lambda group=None: _leave(group, aborted=True))
    os.register_at_fork(after_in_child=_forget)
    journal.restaters.append(_restate)
    hooks.describe_state.append(_record_timeouts)


def _restate() -> list[Record]:
    living = dict.fromkeys([*_joined, *known.values()]) if _joined else {}
    return [*_world, *(record for group in living for record in group.restate())] if living else []


def _record_timeouts(state: State, _: object) -> None:
    """A program can change a group's timeout in several ways, so the backend is asked."""
    sequences = {op_id[0] for wait in state.waits for op_id in wait.op_ids}
    sequences |= {op_id[0] for launch in state.launches for op_id in launch.op_ids}
    for process_group in list(_c10d._world.pg_map) if sequences else ():
        group = known.get(id(process_group))
        if group and any(sequence.id in sequences for sequence in list(group.sequences.values())):
            seconds = min(_timeouts(process_group), default=None)
            if seconds and seconds != group.record.timeout:
                group.record.timeout = seconds
                journal.write(group.record)


def _timeouts(process_group: Any) -> Iterator[float]:
    for device in process_group._device_types:
        backend = process_group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            yield timeout.total_seconds()


def _forget() -> None:
    for group in known.values():
        group.repeats.clear()
    known.clear()
    _joined.clear()


def find(process_group: Any) -> Group | None:
    group = known.get(id(process_group))
    if group is None and _joined and process_group in _c10d._world.pg_group_ranks:  # such as a split of the default
        backend = str(_c10d._world.pg_map[process_group][0])
        if _is_watched(backend):
            name, members = _c10d._world.pg_names[process_group], list(_c10d._world.pg_group_ranks[process_group])
            (group := Group(name, members, backend, None)).adopt(process_group)
    return group


def _is_watched(backend: str) -> bool:
    if all(part.rpartition(":")[2] in WATCHED_BACKENDS for part in backend.split(",")):
        return True
    if backend != "fake" and backend not in _unwatched:
        _unwatched.add(backend)
        journal.write(UnwatchedRecord(backend=backend))
    return False


def _init_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    op_id = _join(original, args, kwargs)
    if op_id is None:
        return original(*args, **kwargs)
    try:
        result = threads.blocking(threads.current(), [op_id], None, original, *args, **kwargs)
    except BaseException:
        _joined.clear()
        raise
    _joined[0].adopt(_c10d._world.default_pg)
    _world.append(JoinedRecord())
    journal.write(_world[-1])
    return result


@contained
def _join(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> OpId | None:
    given = named_arguments(original, args, kwargs)
    backend = str(given.get("backend") or "undefined").lower()
    if _c10d.is_initialized() or backend == "fake":
        return None
    enrolment.enrol()
    if not _is_watched(backend):
        return None
    url = urlparse(given.get("init_method") or "env://")
    rank, size = (_setting(name, given, url.query) for name in ("rank", "world_size"))
    if not 0 <= rank < size:
        return None  # torch refuses this call
    for prepare in hooks.joining:
        prepare()
    enrolment.record_versions()
    host, place = _meeting_place(given.get("store"), url)
    callers = ((stacks.module_of(each), each.f_code.co_name) for each in stacks.walk(sys._getframe()))
    is_reimported = ("__mp_main__", "<module>") in callers
    _world[:] = [WorldRecord(rank, size, host, place, time.monotonic(), environment.test_in(os.environ), is_reimported)]
    journal.write(_world[0])
    _joined[:] = [Group("world", list(range(size)), backend, given.get("timeout"))]
    return _joined[0].record_creation("init_process_group")


def _setting(name: str, given: dict[str, Any], query: str) -> int:
    for value in (given.get(name), *parse_qs(query).get(name, ()), os.environ.get(name.upper())):
        if str(value).isdigit():
            return int(str(value))
    return -1


def _meeting_place(store: Any, url: Any) -> tuple[str, str]:
    """The host, and what tells this job from the others there. Ranks may spell one host in different ways."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return store.host, f"port {store.port}"
    if store is not None:
        return "", getattr(store, "path", None) or f"process {os.getpid()}"
    if url.scheme == "env":
        return os.environ.get("MASTER_ADDR", ""), f"port {os.environ.get('MASTER_PORT')}"
    if url.scheme == "file":
        return "", os.path.realpath(url.path)
    return url.hostname or "", f"port {url.netloc.rpartition(':')[2]}"


def _new_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    group, op_ids = _announce(original, args, kwargs) or (None, [])
    created = _wait_in(op_ids, original, args, kwargs)
    if group is not None:
        group.adopt(created[0])
    return created


@contained
def _announce(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Group | None, list[OpId]]:
    """The group, if this rank is a member, and what this rank waits for."""
    given = named_arguments(original, args, kwargs)
    members, backend, tag = list(given["global_ranks_in_group"]), str(given["backend"]), given.get("pg_tag")
    if not (_joined and members and _is_watched(backend)) or (tag and _c10d._find_pg_by_ranks_and_tag(tag, members)):
        return None, []
    is_member = _c10d.get_rank() in members
    is_split = _is_split(given) and (has_nccl(backend) or not is_member)
    group = Group(str(given["group_name"]), list(map(int, members)), backend, given.get("timeout"), is_split)
    meeting = group.record_creation("new_group")
    awaited = [_joined[0].record_creation("new_group", SPLITTING)] if is_split else [meeting] * is_member
    return group if is_member else None, awaited


def _is_split(given: dict[str, Any]) -> bool:
    """torch splits the communicator of a default group that is bound to a GPU, which takes all of its ranks."""
    default = _c10d._world.default_pg
    if not default.bound_device_id or getattr(given.get("backend_options"), "lazy_init", False):
        return False
    takes = len(inspect.signature(_c10d._get_split_source).parameters)  # later releases also ask for the backend
    return bool(_c10d._get_split_source(*[default, given["backend"]][:takes]))


def _split_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _wait_in(_announce_split(original, args, kwargs), original, args, kwargs)


def _wait_in(op_ids: list[OpId] | None, original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    if not op_ids:  # an outer call may be waiting already
        return original(*args, **kwargs)
    return threads.blocking(threads.current(), op_ids, None, original, *args, **kwargs)


@contained
def _announce_split(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> list[OpId]:
    given, default = named_arguments(original, args, kwargs), _c10d._world.default_pg
    parent = find(given.get("parent_pg") or default)
    is_valid = parent and given.get("split_ranks") and default.bound_device_id
    return [parent.record_creation("split_group", SPLITTING)] if parent and is_valid else []


def _leave(group: Any = None, aborted: bool = False) -> None:
    whole = group is None or group is _c10d._world.default_pg
    left = _joined[0] if whole and _joined else known.pop(id(group), None)
    for finish in hooks.leaving if whole and not aborted else ():
        finish()
    if left is not None:
        left.repeats.clear()  # they keep its backend alive
        call_site = dataclasses.replace(paths.describe_here(), unwinding=failures.describe_in_flight())
        journal.write(LeaveRecord(left.id, call_site, aborted))
    if whole:
        _forget()
