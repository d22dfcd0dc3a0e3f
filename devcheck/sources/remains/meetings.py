"""For each operation that was waited in, where the input shows its other members to have been."""

from ...model.remains import DEFAULT_GROUP, MOST_RANKS, Meeting, Pending, Remains


def meetings(remains: Remains) -> list[Meeting]:
    by_operation: dict[object, dict[int, Pending]] = {}
    for rank, each in sorted(remains.pending.items()):
        place = (each.number, each.is_unpaired) if each.peer is None else frozenset([rank, each.peer])
        by_operation.setdefault((each.group, place), {})[rank] = each
    found = sorted((_meeting(each, remains) for each in by_operation.values()), key=lambda each: each.first.number)
    for meeting in found[:1]:
        meeting.absent.update(
            {rank: quote for rank, quote in remains.named_late.items() if rank not in remains.pending}
        )
    return found


def _meeting(waiters: dict[int, Pending], remains: Remains) -> Meeting:
    rank, first = next(iter(waiters.items()))
    members = [rank, first.peer] if first.peer is not None else remains.members.get(first.group)
    meeting = Meeting(waiters, members or _members(waiters, remains), {}, set())
    silent = []
    others = remains.heard if meeting.members is None and first.group == DEFAULT_GROUP else meeting.members or ()
    for other in (each for each in others if each not in waiters):
        progress = remains.progress.get((other, first.group)) if first.peer is None else None
        if progress and progress.enqueued < first.number:
            meeting.absent[other] = progress.quote
        elif progress and progress.completed >= first.number:
            meeting.past.add(other)
        elif other in remains.dumped and (other in remains.pending or first.peer is not None):
            meeting.absent[other] = None  # if it has issued this one, that is queued behind its own unfinished one
        elif not progress and meeting.members and other not in remains.pending:
            silent.append(other)
    if meeting.absent.keys() <= remains.pending.keys() and _means_absence(silent, meeting, remains):
        meeting.absent.update(dict.fromkeys(silent))
    return meeting


def _members(waiters: dict[int, Pending], remains: Remains) -> list[int] | None:
    """A log gives a rank's number in its group, and those of a mesh's groups are evenly spaced."""
    places = sorted((each.group_rank, rank) for rank, each in waiters.items() if each.group_rank is not None)
    first = next(iter(waiters.values()))
    if first.signature.operation in ("send", "recv", "coalesced") or not places:
        return None
    is_whole = first.group == DEFAULT_GROUP or not first.group or len(waiters) == remains.size
    if all(place == rank for place, rank in places) and is_whole:
        size = first.group_size or remains.size
        return list(range(size)) if size and places[-1][0] < size <= MOST_RANKS else None
    (low, low_rank), (high, high_rank) = places[0], places[-1]
    step = (high_rank - low_rank) // (high - low) if high > low else 0
    size = min(first.group_size or high + 1, MOST_RANKS)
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
