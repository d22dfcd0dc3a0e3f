"""Flight Recorder's dumps. A pickle may hold only plain data, so reading one runs nothing."""

import io
import math
import pickle
import re
import statistics
from typing import Any, NamedTuple

import msgspec

from ...checks import wording
from ...model.remains import DEFAULT_GROUP, Pending, Progress, Quote, Remains
from ...protocol.values import Frame
from .records import signature_of
from .tracebacks import users

KEPT_ENTRIES = 32  # on each side of a rank's first unfinished one
STALE_S = 6 * 3600

_PEER = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d{1,7})")


class _Frame(msgspec.Struct):
    filename: str = ""
    line: int = 0
    name: str = ""


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    profiling_name: str
    pg_id: int = -1
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    is_p2p: bool = False
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    time_created_ns: int = 0
    timeout_ms: int = 0
    frames: list[_Frame] = []


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Config(msgspec.Struct):
    ranks: str = "[]"


class _Content(msgspec.Struct):
    version: str
    entries: list[Any] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a dump holds only plain data")


class Dump(NamedTuple):
    name: str
    rank: int
    members: dict[str, str]  # of each group, as torch writes them
    statuses: dict[str, _Status]  # by this rank's own number for the group
    numbers: dict[str, int]  # those numbers, by the groups' names
    last: dict[str, int]  # the number of the last collective that it has issued in each group
    pending: _Entry | None
    entries: list[_Entry]  # around that one
    time_s: float  # of its last entry


def read_dump(name: str, rank: int, content: bytes) -> Dump:
    """Raises whatever a damaged file may."""
    buffered = io.BufferedReader(io.BytesIO(content), 1 << 20)  # without `peek`, unpickling is four times slower
    plain = _PlainUnpickler(buffered).load() if content.startswith(b"\x80") else msgspec.json.decode(content)
    dump = msgspec.convert(plain, _Content, strict=False)
    numbers, last, first = {}, {}, None
    for at, entry in enumerate(dump.entries):
        group = entry["process_group"][0]
        numbers[group] = entry.get("pg_id", -1)
        if not entry.get("is_p2p"):
            last[group] = entry.get("collective_seq_id", 0)
        if first is None and entry["state"] != "completed" and _is_unfinished(entry, dump.pg_status):
            first = at
    middle = len(dump.entries) if first is None else first
    start = max(0, middle - KEPT_ENTRIES)
    kept = dump.entries[start : middle + KEPT_ENTRIES] + dump.entries[-1:]
    entries = msgspec.convert(kept, list[_Entry], strict=False)
    return Dump(
        name,
        rank,
        {group: config.ranks for group, config in dump.pg_config.items()},
        dump.pg_status,
        msgspec.convert(numbers, dict[str, int], strict=False),
        msgspec.convert(last, dict[str, int], strict=False),
        None if first is None else entries[first - start],
        entries,
        entries[-1].time_created_ns / 1e9 if entries else 0,
    )


def _is_unfinished(entry: dict[str, Any], statuses: dict[str, _Status]) -> bool:
    """A finished one may still be called "scheduled", so the group's own counter decides where there is one."""
    status = statuses.get(str(entry.get("pg_id")))
    if status is None or status.last_enqueued_collective < 0:
        return not entry.get("retired")
    if status.last_completed_collective == status.last_enqueued_collective:
        return False
    return entry.get("p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id", 0) > status.last_completed_collective


def add_dumps(remains: Remains, dumps: list[Dump]) -> None:
    middle = statistics.median_high([each.time_s for each in dumps if each.time_s] or [0])
    stale = [each for each in dumps if each.time_s and abs(each.time_s - middle) > STALE_S]
    if stale:
        remains.notices.append(f"the dumps of {wording.ranks(each.rank for each in stale)} are from another run")
    dumps = [each for each in dumps if each not in stale]
    for group, listed in {group: listed for each in dumps for group, listed in each.members.items()}.items():
        if ranks := list(map(int, re.findall(r"\d{1,7}", listed))):
            remains.members[group] = ranks
    remains.dumped = {each.rank for each in dumps}
    remains.size = len(remains.members.get(DEFAULT_GROUP, ())) or remains.size
    awaited = {each.pending.process_group[0]: each.pending.pg_id for each in dumps if each.pending}
    for dump in dumps:
        if dump.pending:
            remains.pending[dump.rank] = _pending(dump, dump.pending, remains)
        for entry in (each for each in dump.entries if not each.is_p2p and each.process_group[0] in awaited):
            issued = _pending(dump, entry, remains)
            remains.issued.setdefault((issued.group, issued.number), {})[dump.rank] = issued
        for group in awaited.keys() & (dump.members.keys() | dump.numbers.keys()):
            # Only an entry says which counters are a group's. Without one they are likely where a peer has them.
            status = dump.statuses.get(str(dump.numbers.get(group, awaited[group])), _Status())
            enqueued = dump.last.get(group, status.last_enqueued_collective)
            quote = Quote(
                dump.name, 0, f"the last collective that it issued in that group is number {max(0, enqueued)}"
            )
            remains.progress[dump.rank, group] = Progress(enqueued, status.last_completed_collective, quote)


def _pending(dump: Dump, entry: _Entry, remains: Remains) -> Pending:
    group, text = entry.process_group[0], entry.profiling_name.rpartition(":")[2]
    operation, elements = text.partition(" ")[0], sum(math.prod(each[:32]) for each in entry.input_sizes[:1000])
    signature = signature_of(operation, elements, "".join(entry.input_dtypes[:1]), entry.timeout_ms)
    number = entry.p2p_seq_id if entry.is_p2p else entry.collective_seq_id
    pending = Pending(
        Quote(dump.name, 0, f"{text}, number {number} of group {group}"), operation, number, signature, group
    )
    if entry is dump.pending or dump.pending is None:
        pending.frames = users(tuple(Frame(each.filename, each.line, each.name) for each in entry.frames[:100]))
    if peer := _PEER.match(text):
        pending.peer = next(iter(remains.members.get(group, [])[int(peer[1]) :]), None)
    return pending
