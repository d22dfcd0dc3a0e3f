"""Process groups: joining the job, creating a group and leaving it."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlparse

from . import failures, lifecycle, threads, vocabulary
from .journal import contained, journal
from .patching import before, named_arguments, wrap
from .threads import Ticket

WATCHED_BACKENDS = ("gloo", "nccl", "undefined")


class Lane:
    """Operations that pair up with other ranks' in the order they were issued."""

    def __init__(self) -> None:
        self.id = next(_ids)
        self.count = 0


class Group:
    def __init__(self, name: str, members: list[int], backend: str, timeout: Any) -> None:
        self.id, self.members, self.backend = next(_ids), members, backend
        self.lanes: dict[tuple, Lane] = {}
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else None
        journal.write("group", id=self.id, name=name, members=members, backend=backend, timeout=seconds)

    def lane(self, *key: Any) -> Lane:
        if key not in self.lanes:
            self.lanes[key] = Lane()
        return self.lanes[key]

    def record_creation(self, operation: str) -> Ticket:
        lane = self.lane("creation")
        spot = vocabulary.describe_here()
        journal.write("creation", group=self.id, lane=lane.id, operation=operation, spot=spot)
        threads.process.operations += 1
        return lane.id, 0


_ids = itertools.count()
_groups: dict[int, Group] = {}  # by id() of the ProcessGroup, which torch keeps alive until it is destroyed
_joined: list[Group] = []  # the default group, from the call of init_process_group on
_c10d: Any = None


def install(c10d: Any) -> None:
    global _c10d
    _c10d = c10d
    wrap(c10d, "init_process_group", _init_process_group)
    wrap(c10d, "_new_process_group_helper", _new_process_group)
    before(c10d, "destroy_process_group", _leave)
    os.register_at_fork(after_in_child=_forget)


def _forget() -> None:
    _groups.clear()
    _joined.clear()


def find(process_group: Any) -> Group | None:
    group = _groups.get(id(process_group))
    if group is None and _joined and process_group in _c10d._world.pg_group_ranks:  # such as a split of the default
        backend = str(_c10d._world.pg_map[process_group][0])
        if _is_watched(backend):
            members = list(_c10d._world.pg_group_ranks[process_group])
            group = _groups[id(process_group)] = Group(_c10d._world.pg_names[process_group], members, backend, None)
    return group


def _is_watched(backend: str) -> bool:
    return all(part.rpartition(":")[2] in WATCHED_BACKENDS for part in backend.split(","))


def _init_process_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    ticket = _join(original, args, kwargs)
    if ticket is None:
        return original(*args, **kwargs)
    try:
        result = threads.blocking(threads.current(), [ticket], None, original, *args, **kwargs)
    except BaseException:
        _joined.clear()
        raise
    _groups[id(_c10d._world.default_pg)] = _joined[0]
    journal.write("joined")
    return result


@contained
def _join(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Ticket | None:
    given = named_arguments(original, args, kwargs)
    backend = str(given.get("backend") or "undefined").lower()
    if _c10d.is_initialized() or backend == "fake":
        return None
    lifecycle.enrol()
    if not _is_watched(backend):
        journal.write("unwatched", backend=backend)
        return None
    url = urlparse(given.get("init_method") or "env://")
    rank, size = (_setting(name, given, url.query) for name in ("rank", "world_size"))
    if not 0 <= rank < size:
        return None  # torch refuses this call
    from . import collectives

    collectives.install()
    lifecycle.record_versions()
    host, place = _meeting_place(given.get("store"), url)
    journal.write("world", rank=rank, size=size, host=host, place=place, time=time.monotonic())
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
    group = _announce(original, args, kwargs)
    if group is None:
        return original(*args, **kwargs)
    ticket = contained(group.record_creation)("new_group")
    tickets = [ticket] if ticket and _c10d.get_rank() in group.members else []
    created = threads.blocking(threads.current(), tickets, None, original, *args, **kwargs)
    if tickets:
        _groups[id(created[0])] = group
    return created


@contained
def _announce(original: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Group | None:
    given = named_arguments(original, args, kwargs)
    members, backend, tag = list(given["global_ranks_in_group"]), str(given["backend"]), given.get("pg_tag")
    if not (_joined and members and _is_watched(backend)) or (tag and _c10d._find_pg_by_ranks_and_tag(tag, members)):
        return None
    return Group(str(given["group_name"]), [int(member) for member in members], backend, given.get("timeout"))


def _leave(group: Any = None) -> None:
    whole = group is None or group is _c10d._world.default_pg
    left = _joined[0] if whole and _joined else _groups.pop(id(group), None)
    if left is not None:
        spot = {**vocabulary.describe_here(), "unwinding": failures.describe_in_flight()}
        journal.write("leave", group=left.id, spot=spot)
    if whole:
        _forget()
