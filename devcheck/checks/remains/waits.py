"""Follows the waits from rank to rank, to those that nobody else holds up."""

from collections.abc import Iterable
from typing import NamedTuple

from ...model.remains import DEFAULT_GROUP, Pending, Quote, Remains
from ...model.scripts import Scripts, Site
from .. import wording
from ..collectives.deadlocks import DEADLOCK
from ..collectives.mismatches import COLLECTIVE_MISMATCH
from ..failures.timeouts import COLLECTIVE_TIMEOUT, NETWORK_HELP, TRANSPORT_FAILURE
from ..findings import Finding
from .quoting import quoted

NEXT_RUN = (
    "give the logs of all nodes; for the next run, put `devcheck watch --` before the command, or set "
    "`TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_FR_DUMP_TEMP_FILE=SHARED/rank_` and give those files"
)
_LATE_HELP = "a log seldom says why: see that rank's last lines and its node's `dmesg`; `devcheck watch` shows its line"


class Meeting(NamedTuple):
    """One operation, and where its other members were."""

    waiters: dict[int, Pending]
    members: list[int] | None
    absent: dict[int, Quote | None]  # had not issued it. Without a quote, that is taken from their silence
    behind: set[int]  # had issued it, behind an operation that was unfinished too
    past: set[int]  # had finished it

    @property
    def first(self) -> Pending:
        return next(iter(self.waiters.values()))

    @property
    def name(self) -> str:
        number = f" (number {self.first.number} of its group)" * bool(self.first.number)
        return f"`{self.first.operation}`{number}" if self.first.operation else "a collective"


def meetings(remains: Remains) -> list[Meeting]:
    by_operation: dict[object, dict[int, Pending]] = {}
    for rank, each in sorted(remains.pending.items()):
        key = (each.group, each.number) if each.peer is None else (each.group, frozenset([rank, each.peer]))
        by_operation.setdefault(key, {})[rank] = each
    return sorted((_meeting(each, remains) for each in by_operation.values()), key=lambda each: each.first.number)


def _meeting(waiters: dict[int, Pending], remains: Remains) -> Meeting:
    rank, first = next(iter(waiters.items()))
    members = [rank, first.peer] if first.peer is not None else remains.members.get(first.group)
    meeting = Meeting(waiters, members or _members(waiters, remains), {}, set(), set())
    silent = []
    others = remains.heard if meeting.members is None and first.group == DEFAULT_GROUP else meeting.members or ()
    for other in (each for each in others if each not in waiters):
        progress = remains.progress.get((other, first.group)) if first.peer is None else None
        if progress and progress.enqueued < first.number:
            meeting.absent[other] = progress.quote
        elif progress and progress.completed >= first.number:
            meeting.past.add(other)
        elif other in remains.pending:
            meeting.behind.add(other)
        elif other in remains.dumped and first.peer is not None:
            meeting.absent[other] = None
        elif not progress and meeting.members:
            silent.append(other)
    if not meeting.absent and _means_absence(silent, meeting, remains):
        meeting.absent.update(dict.fromkeys(silent))
    return meeting


def _members(waiters: dict[int, Pending], remains: Remains) -> list[int] | None:
    """A log gives a rank's number in its group, and those of a mesh's groups are evenly spaced."""
    places = sorted((each.group_rank, rank) for rank, each in waiters.items() if each.group_rank is not None)
    first = next(iter(waiters.values()))
    if first.operation in ("SEND", "RECV", "COALESCED") or not places:
        return None
    is_whole = first.group == DEFAULT_GROUP or not first.group or len(waiters) == remains.size
    if all(place == rank for place, rank in places) and is_whole:
        size = first.group_size or remains.size
        return list(range(size)) if size and places[-1][0] < size <= 10**6 else None
    (low, low_rank), (high, high_rank) = places[0], places[-1]
    step = (high_rank - low_rank) // (high - low) if high > low else 0
    size = min(first.group_size or high + 1, 10**6)
    if step <= 0 or any(rank != low_rank + (place - low) * step for place, rank in places):
        return None
    members = [low_rank + (place - low) * step for place in range(size)]
    # Without its size, the group may have more members than these.
    return members if members[0] >= 0 and (first.group_size or len(members) > len(waiters)) else None


def _means_absence(silent: list[int], meeting: Meeting, remains: Remains) -> bool:
    """Only if they would have been heard. A launcher may end a waiter before its own timeout, but seldom most."""
    if remains.dumped:  # a node's files may simply not have been given
        is_block = len(silent) >= 4 and silent == list(range(silent[0], silent[0] + len(silent)))
        return len(silent) < len(remains.dumped) and not is_block
    is_whole = remains.launched >= (remains.size or 10**9) or remains.heard.issuperset(silent)
    return is_whole and len(silent) < len(meeting.waiters)


def mismatch(found: list[Meeting], remains: Remains, scripts: Scripts) -> Finding | None:
    for meeting in (each for each in found if each.first.peer is None and each.first.number):
        calls = {**remains.issued.get((meeting.first.group, meeting.first.number), {}), **meeting.waiters}
        kinds = {rank: (each.operation, each.payload) for rank, each in calls.items()}
        if len(set(kinds.values())) > 1 and not any(each in ("SEND", "RECV") for each, _ in kinds.values()):
            sides = wording.fold(calls, lambda each: (each.operation, each.payload))[:4]
            told = [
                wording.do(ranks, f"call `{each.operation}`") + f" with {each.payload}" * bool(each.payload)
                for ranks, each in sides
            ]
            sites = [scripts.site(ranks, each.frames or _raised_at(ranks, remains)) for ranks, each in sides]
            return COLLECTIVE_MISMATCH(
                f"at number {meeting.first.number} of their group, {', and '.join(told)}",
                "make every rank call the same collectives in the same order, with the same shapes",
                [each for each in sites if each.file],
                quoted(each.quote for _, each in sides),
                blamed=wording.minority(kinds),
            )
    return None


def _raised_at(ranks: Iterable[int], remains: Remains) -> tuple:
    wanted = set(ranks)
    return next((each.failure.frames for each in remains.raised if each.rank in wanted and each.failure.frames), ())


def _sites(meeting: Meeting, remains: Remains, scripts: Scripts) -> list[Site]:
    frames = next((each.frames for each in meeting.waiters.values() if each.frames), ())
    site = scripts.site(
        list(meeting.waiters), frames or _raised_at(meeting.waiters, remains), f"waited in {meeting.name}"
    )
    return [site] if site.file else []


def cause_of_waits(found: list[Meeting], remains: Remains, scripts: Scripts) -> Finding:
    late = {rank: each for each in found for rank in [*each.absent, *remains.named_late] if rank not in remains.pending}
    unfinished = [each for each in found if each.past and not each.absent and not each.behind and remains.dumped]
    meeting = next(iter(late.values()), None) or next(iter(unfinished), found[0])
    sites, waiting = _sites(meeting, remains, scripts), wording.ranks(meeting.waiters)
    if late:
        proofs = [remains.named_late.get(rank) or each.absent.get(rank) for rank, each in late.items()]
        notes = quoted([meeting.first.quote, *filter(None, proofs)])
        if unheard := [
            rank for rank, proof in zip(late, proofs, strict=True) if not proof and rank not in remains.dumped
        ]:
            notes.append(f"{wording.ranks(unheard)} left no {'dump' if remains.dumped else 'word of a timeout'}")
        summary = f"{wording.ranks(late)} never came to what others waited in: {waiting} timed out in {meeting.name}"
        return COLLECTIVE_TIMEOUT(summary, _LATE_HELP, sites, notes, blamed=late)
    notes = quoted(each.first.quote for each in [meeting, *unfinished, *found])
    if ranks := [rank for each in unfinished for rank in each.waiters]:
        summary = f"{wording.ranks(ranks)} never finished what the other members did, such as {meeting.name}"
        help = "its GPU has stopped: see the node's `dmesg` for Xid errors, and its log for a CUDA error"
        return COLLECTIVE_TIMEOUT(summary, help, sites, notes, blamed=ranks)
    for each in (each for each in found if each.members and len(each.waiters) == len(each.members)):
        if not each.first.operation:  # they may have been in different ones
            continue
        if each.first.peer is None or len({one.operation for one in each.waiters.values()}) > 1:
            notes = [*quoted([each.first.quote]), "a GPU that is still busy with earlier work looks the same"]
            summary = f"every member was in {each.name}, and it did not end within the timeout"
            return TRANSPORT_FAILURE(summary, NETWORK_HELP, _sites(each, remains, scripts), notes, blamed=[])
    if (
        len(found) > 1
        and remains.dumped.issuperset(remains.pending)
        and all(_is_closed(each, remains) for each in found)
    ):
        summary = f"{wording.ranks(remains.pending)} waited for each other, in different operations"
        sites = [site for each in found[:4] for site in _sites(each, remains, scripts)]
        return DEADLOCK(summary, "issue these operations in one order on every rank", sites, notes, blamed=[])
    summary = f"{waiting} waited in {meeting.name} until the timeout, and the input does not show for whom"
    return COLLECTIVE_TIMEOUT(summary, NEXT_RUN, sites, notes, blamed=[])


def _is_closed(meeting: Meeting, remains: Remains) -> bool:
    return bool(meeting.members) and all(each in remains.pending for each in meeting.members or ())
