"""Gives the waits in logs and dumps to the model, as the records that the ranks' agents would have written.

The model takes a missing call to mean that none was made. So each operation that was waited in becomes a group of its
own, which lists only the members whose place is known, and says whether there may be others.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...model.reading import Reader
from ...model.remains import MOST_RANKS, Meeting, Pending, Remains
from ...protocol.collectives import (
    CallRecord,
    CompletedRecord,
    FailedRecord,
    GroupRecord,
    JoinedRecord,
    SequenceRecord,
    WorldRecord,
)
from ...protocol.encoding import Record
from ...protocol.processes import EndedRecord, ProcessRecord
from ...protocol.values import CallSite, Signature, Stack

# A name in a log or dump holds one of these, less the underscores. The first that it holds counts.
_OPERATIONS = (
    "barrier all_reduce all_gather reduce_scatter all_to_all broadcast reduce gather scatter send recv".split()
)
_SIZED_ALIKE = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")  # on every member
_DTYPES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Byte": ("uint8", 1),
}


def signature_of(name: str, size: int | tuple[int, ...] = 0, dtype: str = "", timeout_ms: int = 0) -> Signature:
    """`size` is the input's shape, or its count of elements."""
    plain = name.replace("_", "").lower()
    operation = next((each for each in _OPERATIONS if each.replace("_", "") in plain), plain)
    signature = Signature(operation, timeout=min(timeout_ms, 10**12) / 1000 if timeout_ms > 0 else None)
    if operation not in _SIZED_ALIKE:
        return signature
    shape, count = (size, math.prod(size)) if isinstance(size, tuple) else ((), size)
    dtype, item_bytes = _DTYPES.get(dtype, (dtype.lower(), 4))
    return replace(signature, shape=shape, count=count, dtype=dtype, item_bytes=item_bytes)


def record_waits(remains: Remains) -> None:
    raised_at = {each.rank: each.failure.frames for each in reversed(remains.raised) if each.failure.frames}
    by_rank: dict[int, list[Record | list[int]]] = {}
    for number, meeting in enumerate(remains.meetings):
        members = tuple(
            sorted(each for each in {*meeting.waiters, *meeting.absent, *meeting.past} if each < MOST_RANKS)
        )
        has_others = meeting.members is None or len(members) < len(meeting.members)
        group = GroupRecord(number, str(number), members, "", has_others=has_others)
        for rank in members:
            by_rank.setdefault(rank, []).extend(
                [group, *_part(rank, number, meeting, remains, raised_at.get(rank, ()))]
            )
    reader, size = Reader(remains.job), max(by_rank, default=0) + 1
    for rank, records in sorted(by_rank.items()):
        process = reader.add(ProcessRecord())
        reader.read(process, [WorldRecord(rank, size, "", ""), JoinedRecord(), *records])
        if rank in remains.pending:
            reader.ended(process.ending, EndedRecord(None, 0))


def _part(rank: int, number: int, meeting: Meeting, remains: Remains, raised_at: Stack) -> Iterator[Record | list[int]]:
    """What one member did in a meeting. Its group, sequence and call all have the meeting's `number`."""
    if waited := meeting.waiters.get(rank):
        yield from _issue(number, waited, raised_at)
        yield FailedRecord([(number, 0)], "Watchdog caught collective operation timeout")
    elif rank in meeting.past:
        finished = remains.issued.get((meeting.first.group, meeting.first.number), {}).get(rank)
        yield from _issue(number, finished, ()) if finished else [SequenceRecord(number, number, 1, on_stream=True)]
        yield from [CompletedRecord((number, 0))] * (rank in remains.dumped)


def _issue(number: int, pending: Pending, raised_at: Stack) -> list[Record | list[int]]:
    signature = replace(pending.signature, peer=pending.peer)
    if pending.is_unpaired:
        signature = Signature("", timeout=signature.timeout)
    return [CallRecord(number, number, number, signature, CallSite(pending.frames or raised_at), True), [number]]
