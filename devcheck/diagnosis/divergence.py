"""`missing-collective` and `collective-mismatch`: from where the ranks visibly fail back to where they first parted."""

from typing import NamedTuple

from . import remedies, wording
from .findings import Finding, Site, finding
from .job import Job
from .lines import WINDOW, Call, Line
from .matching import Conflict, carried, same_place, subject
from .records import Spot, Stack
from .seats import holder
from .source import Block, Sources
from .world import Process

MOST_SIDES = 6


class Side(NamedTuple):
    ranks: list[int]
    call: Call
    line: Line

    @property
    def frames(self) -> Stack:
        """A logged value is synced far from the `self.log` that asked for it."""
        spot = self.call.spot
        return spot.logged_at if spot.logged_at and wording.runs_whole_loop(spot) else spot.frames


def sides_at(line: Line, position: int) -> list[Side]:
    def place(call: Call) -> object:
        spot = call.spot
        return spot.frames[:3], spot.route, spot.key, spot.name, spot.state, call.signature.operation

    return [Side(ranks, call, line) for ranks, call in wording.fold(line.row(position), place)]


def first_divergence(line: Line, position: int) -> int:
    """Different places alone prove nothing, so an earlier row is blamed only with evidence that a rank slipped."""
    for drift in line.drifts:
        if drift < position and _slipped(line, drift, position):
            return drift
    start = position
    while start > max(0, position - WINDOW) and _unrelated(sides_at(line, start - 1)):
        start -= 1
    return start


def _unrelated(sides: list[Side]) -> bool:
    """Whether the ranks are in different operations, and not merely on two lines that call the same one."""
    operations = {(side.call.spot.route, side.call.spot.key, side.call.spot.metric) for side in sides}
    by_hand = all(side.call.spot.entry == side.call.signature.operation for side in sides)
    return len(operations) > 1 and not by_hand


def _slipped(line: Line, drift: int, failure: int) -> Side | None:
    """The side that makes an extra call here: it makes the others' call a little later."""
    sides = sides_at(line, drift)
    for extra in sides:
        for other in sides:
            later = range(drift + 1, min(failure, drift + WINDOW) + 1)
            catches_up = other is not extra and _passes(line, extra.ranks[0], later, other.call.spot)
            nearby = range(max(0, drift - WINDOW), drift + WINDOW)
            if catches_up and not _passes(line, other.ranks[0], nearby, extra.call.spot):
                return extra
    return None


def _passes(line: Line, rank: int, positions: range, spot: Spot) -> bool:
    calls = (line.call(rank, position) for position in positions)
    return any(call and same_place(call.spot, spot) for call in calls)


def guard_of(side: Side, other: Side, sources: Sources) -> Block | None:
    """The `if` or loop that holds this side's call, and that the other side is not in."""
    theirs = {(block.file, block.line) for block in sources.blocks(other.frames)}
    own = [block for block in sources.blocks(side.frames) if block.kind != "try" and block[:2] not in theirs]
    return next((block for block in own if block.tests_rank), own[0] if own else None)


def in_opposite_arms(one: Side, other: Side, sources: Sources) -> bool:
    arms = {block[:2]: block.arm for block in sources.blocks(one.frames) if block.kind == "if"}
    return any(arms.get(block[:2], block.arm) != block.arm for block in sources.blocks(other.frames))


def _suspicion(side: Side, other: Side, sources: Sources) -> tuple[bool, ...]:
    """How much this side looks like the one that does something extra."""
    guard, own, theirs = guard_of(side, other, sources), side.frames[:1], other.frames[:1]
    return (
        bool(guard and guard.tests_rank),
        wording.runs_whole_loop(other.call.spot) and own != theirs and side.frames[-1:] == other.frames[-1:] != own,
        bool(guard and guard.kind == "loop"),
        bool(guard),
        bool(side.call.spot.key or side.call.spot.metric or side.call.spot.purpose not in ("", "step")),
        side.call.spot.purpose == "step",
        own < theirs,
    )


def most_suspicious(sides: list[Side], sources: Sources) -> Side:
    return max(sides, key=lambda side: _suspicion(side, next(each for each in sides if each is not side), sources))


def divergence_finding(job: Job, line: Line, position: int, sources: Sources) -> Finding:
    """For a row that clashes, or that some members will never join."""
    start = first_divergence(line, position) if line.kind == "collective" else position
    sides, conflict = sides_at(line, start), line.conflict_at(start)
    notes = _history(line, start, position, sides)
    extra = _slipped(line, start, max(position, start + 1)) if line.kind == "collective" else None
    if conflict and (line.kind == "channel" or _one_operation(sides, extra, sources)):
        return _mismatch(line, start, conflict, notes, sources)
    if start == position and not conflict:
        return _abandoned(job, sides, position, notes, sources)
    extra = extra or most_suspicious(sides, sources)
    return skipped_finding(extra, [side for side in sides if side != extra], notes, sources)


def _one_operation(sides: list[Side], extra: Side | None, sources: Sources) -> bool:
    """Whether the ranks mean to do the same thing, and no rank has skipped it and gone on."""
    first = sides[0]
    for other in sides[1:]:
        if in_opposite_arms(first, other, sources):
            continue
        spots = first.call.spot, other.call.spot
        same_line = first.frames[:1] == other.frames[:1] and spots[0].entry == spots[1].entry
        alike = all(spot.key for spot in spots) or all(spot.metric for spot in spots)
        guards = (guard_of(first, other, sources), guard_of(other, first, sources))
        same_call = same_line and not wording.runs_whole_loop(spots[0]) and spots[0].purpose == spots[1].purpose
        if same_call and not any(guards):
            continue
        if (
            extra
            or any(guard and guard.tests_rank for guard in guards)
            or not (alike or spots[0].route == spots[1].route)
        ):
            return False
        if not alike and any(guards):
            return False
    return True


def _history(line: Line, start: int, position: int, sides: list[Side]) -> list[str]:
    if line.kind != "collective":
        return []
    agreed = f"the ranks agreed on {wording.count(start, 'collective')}" if start else ""
    if start == position:
        return [agreed + " before this one"] if agreed else []
    paired = f"at the {wording.ordinal(start + 1)}, unrelated calls of `{sides[0].call.signature.operation}` paired up"
    visible = f"the job visibly failed at the {wording.ordinal(position + 1)}"
    return ["; ".join(filter(None, [agreed, f"{paired}, and {visible}"]))]


def skipped_finding(extra: Side, others: list[Side], notes: list[str], sources: Sources) -> Finding:
    skipping = [rank for side in others for rank in side.ranks]
    guard = guard_of(extra, others[0], sources)
    summary = f"{wording.do(extra.ranks, wording.doing(extra.call, extra.line.group))}, and "
    summary += wording.do(skipping, "never do")
    sites = _guarded_sites(extra, guard, sources)
    sites += [
        sources.site(side.ranks, side.frames, f"went on to {wording.activity(side.call, side.line.group)}")
        for side in others[:MOST_SIDES]
    ]
    blamed = wording.minority({**dict.fromkeys(skipping, False), **dict.fromkeys(extra.ranks, True)})
    return finding("missing-collective", summary, remedies.for_missing(extra.call, guard), sites, notes, blamed=blamed)


def _guarded_sites(side: Side, guard: Block | None, sources: Sources, label: str = "") -> list[Site]:
    """The call, and the `if` that keeps other ranks from it, be that in the same function or in a caller."""
    frames = side.frames
    depth = next((at for at, frame in enumerate(frames) if guard in sources.blocks((frame,))), None)
    if guard is None or depth is None or not (guard.kind == "if" and (depth == 0 or guard.tests_rank)):
        return [sources.site(side.ranks, frames, label)]
    guarded = sources.site(side.ranks, frames[depth:], "gets there from here" if depth else label, guard.line)
    # A helper may test the rank rightly, and be called under a test that is wrong.
    outer = [
        sources.site(side.ranks, frames[at:], "gets there from here", block.line)
        for at in range(depth + 1, len(frames))
        for block in sources.blocks(frames[at : at + 1])
        if block.tests_rank
    ]
    return [sources.site(side.ranks, frames, label)] * bool(depth) + [guarded, *outer[:1]]


def _abandoned(job: Job, sides: list[Side], position: int, notes: list[str], sources: Sources) -> Finding:
    side, line = sides[-1], sides[-1].line
    absent = {rank: _whereabouts(holder(job, line.group.world, rank), line, rank) for rank in line.absent(position)}
    gone = {rank: where for rank, where in absent.items() if where} or dict.fromkeys(absent, ((), "did not come"))
    ifs = [block for block in sources.blocks(side.frames) if block.kind == "if"]
    guard = next((block for block in ifs if block.tests_rank), None)
    guard = guard or next((block for block in ifs if block.arm == "after"), None)
    waiting = [rank for each in sides for rank in each.ranks]
    verb = "never do"
    if line.kind == "channel":
        verb = "never receive it" if side.call.signature.operation == "send" else "never send"
    summary = f"{wording.do(waiting, wording.doing(side.call, line.group))}, and {wording.do(gone, verb)}"
    sites = _guarded_sites(side, guard, sources)
    sites += [sources.site(each.ranks, each.frames) for each in sides[:-1][:MOST_SIDES]]
    sites += [sources.site(ranks, *where) for ranks, where in wording.fold(gone, lambda where: where)[:MOST_SIDES]]
    blamed = waiting if len(waiting) < len(gone) else list(gone)
    return finding("missing-collective", summary, remedies.for_missing(side.call, guard), sites, notes, blamed=blamed)


def _whereabouts(process: Process | None, line: Line, rank: int) -> tuple[Stack, str] | None:
    left = line.group.left.get(rank) or line.group.world.whole.left.get(rank)
    if left and left.frames and left.entry:
        return left.frames, "went on to `destroy_process_group()`"
    if process and process.now and process.now.joining:
        return process.now.frames, "waits for that process to exit"
    if process is None or not (left or process.is_over):
        return None
    if process.exit and process.exit.frames:
        return process.exit.frames, "exited"
    before = line.call(rank, line.count(rank) - 1) if line.count(rank) else None
    return (before.spot.frames, "finished; this was its last collective") if before else ((), "finished without it")


def _mismatch(line: Line, position: int, conflict: Conflict, notes: list[str], sources: Sources) -> Finding:
    row = line.row(position)
    folded = wording.fold(conflict.values, lambda value: value)
    lead = Side(folded[0][0], row[folded[0][0][0]], line)
    verb = {"operation": "call `{}()`", "subject": "sync {}", "reduction": "reduce with {}", "root": "name {}"}
    phrases = [wording.do(ranks, verb.get(conflict.aspect, "pass {}").format(value)) for ranks, value in folded[:3]]
    spot = lead.call.spot
    if conflict.aspect in ("operation", "subject"):
        summary = f"{phrases[0]} where {' and '.join(phrases[1:])}"
    else:
        what = wording.activity(lead.call, line.group)
        if line.kind == "channel":
            what = f"a message from rank {line.members[0]} to rank {line.members[1]}"
        what += f" (state `{spot.state}`)" if spot.state else ""
        summary = f"the ranks disagree in {what}: {', and '.join(phrases)}"
    if dimensions := _dimension_counts(row, conflict):
        summary = f"the state `{spot.state}` of {carried(spot)} has {dimensions}"
    aspect = conflict.aspect
    if longer := _longer_list_state(line, position, conflict):
        state = row[longer[0]].spot.state
        summary = f"the list state `{state}` of {carried(spot)} has more entries on {wording.ranks(longer)} than on "
        summary, aspect = summary + wording.ranks(set(row) - set(longer)), "entries"
    labelled = {rank: (Side([], row[rank], line).frames, value) for rank, value in conflict.values.items()}
    sites = [sources.site(ranks, *place) for ranks, place in wording.fold(labelled, lambda place: place)[:MOST_SIDES]]
    if not conflict.fatal:
        notes = [*notes, "the backend raises no error for this, and combines the data anyway"]
    return finding(
        "collective-mismatch",
        summary,
        remedies.for_mismatch(lead.call, aspect),
        sites,
        notes,
        blamed=wording.minority(conflict.values),
    )


def _longer_list_state(line: Line, position: int, conflict: Conflict) -> list[int]:
    """The ranks that are still syncing one state of a metric when the others have gone on to the next."""
    row, before = line.row(position), line.row(position - 1) if position else {}
    if conflict.aspect != "subject" or len({subject(call.spot)[:3] for call in row.values()}) > 1:
        return []
    return [rank for rank, call in row.items() if rank in before and subject(before[rank].spot) == subject(call.spot)]


def _dimension_counts(row: dict[int, Call], conflict: Conflict) -> str:
    """torchmetrics first gathers each state's shape, so a clash there is one in the number of dimensions."""
    calls = row.values()
    gathers_shapes = all(
        call.spot.state and call.signature.dtype == "int64" and len(call.signature.shape) == 1 for call in calls
    )
    if conflict.aspect != "size" or not gathers_shapes:
        return ""
    folded = wording.fold(row, lambda call: call.signature.count)
    return " and ".join(
        f"{wording.count(call.signature.count, 'dimension')} on {wording.ranks(ranks)}" for ranks, call in folded
    )
