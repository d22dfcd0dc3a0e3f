"""`missing-collective` and `collective-mismatch`: from where the ranks visibly fail back to where they first parted."""

from . import remedies, wording
from .findings import Finding, Site, finding
from .job import Job
from .lines import WINDOW, Call, Line
from .matching import Conflict, are_other_metrics, carried, same_place, subject
from .records import Branch, Spot, Stack
from .seats import holder
from .sides import Side, in_opposite_arms, most_suspicious, own_branches, own_tests, sides_at
from .source import Sources
from .world import Process

MOST_SIDES = 6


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


def divergence_finding(job: Job, line: Line, position: int, sources: Sources) -> Finding:
    """For a row that clashes, or that some members will never join."""
    start = first_divergence(line, position) if line.kind == "collective" else position
    sides, conflict = sides_at(line, start), line.conflict_at(start)
    notes = _history(line, start, position, sides)
    extra = _slipped(line, start, max(position, start + 1)) if line.kind == "collective" else None
    if conflict and (line.kind == "channel" or _one_operation(sides, extra)):
        return _mismatch(line, start, conflict, notes, sources)
    if start == position and not conflict:
        return _abandoned(job, sides, position, notes, sources)
    extra = extra or most_suspicious(sides)
    return skipped_finding(extra, [side for side in sides if side != extra], notes, sources)


def _one_operation(sides: list[Side], extra: Side | None) -> bool:
    """Whether the ranks mean to do the same thing, and no rank has skipped it and gone on."""
    first = sides[0]
    for other in sides[1:]:
        if in_opposite_arms(first, other):
            continue
        spots = first.call.spot, other.call.spot
        own = own_branches(first, spots[1:]), own_branches(other, spots[:1])
        same_line = first.frames[:1] == other.frames[:1] and spots[0].entry == spots[1].entry
        same_call = same_line and not wording.runs_whole_loop(spots[0]) and spots[0].purpose == spots[1].purpose
        if same_call and not any(own):
            continue
        if all(spot.key for spot in spots) or all(spot.metric for spot in spots):
            is_skipped = bool(own_tests(first, spots[1])) != bool(own_tests(other, spots[0]))
        else:
            is_skipped = any(own) or spots[0].route != spots[1].route
        if extra or is_skipped:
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
    summary = f"{wording.do(extra.ranks, wording.doing(extra.call, extra.line.group))}, and "
    summary += wording.do(skipping, "never do")
    tests = own_tests(extra, *(side.call.spot for side in others))
    sites = _guarded_sites(extra, tests, sources)
    sites += [
        sources.site(side.ranks, side.frames, f"went on to {wording.activity(side.call, side.line.group)}")
        for side in others[:MOST_SIDES]
    ]
    blamed = wording.minority({**dict.fromkeys(skipping, False), **dict.fromkeys(extra.ranks, True)})
    return _missing(summary, extra, skipping[0], tests, sites, notes, blamed)


def _missing(
    summary: str, side: Side, absent: int, tests: list[Branch], sites: list[Site], notes: list[str], blamed: list[int]
) -> Finding:
    is_known = side.is_known_to(absent)
    help = remedies.for_missing(side.call, is_conditional=bool(tests), is_known=is_known)
    is_training = side.call.spot.purpose in (*wording.PURPOSES, "step") and is_known
    return finding(
        "missing-collective", summary, help, sites, notes + _progress(side.line) * is_training, blamed=blamed
    )


def _progress(line: Line) -> list[str]:
    """How far each rank has come in its training, where they differ."""
    ranks = line.group.world.ranks
    seen = {rank: ranks[rank].exit or ranks[rank].now for rank in line.members if rank in ranks}
    counts = {rank: (each.forwards, each.steps) for rank, each in seen.items() if each}
    for at, what in enumerate(("training forwards", "optimizer steps")):
        if len({each[at] for each in counts.values()}) > 1:
            return [f"{what} so far: {wording.by_rank({rank: f'{each[at]:,}' for rank, each in counts.items()})}"]
    return []


def _guarded_sites(side: Side, tests: list[Branch], sources: Sources) -> list[Site]:
    """The call, and the tests that keep other ranks from it, in the same function or in its callers."""
    outermost = {test.depth: test.line for test in tests}  # in each frame
    callers = [
        sources.site(side.ranks, side.frames[depth:], "gets there from here", line)
        for depth, line in outermost.items()
        if depth
    ]
    return [sources.site(side.ranks, side.frames, since=outermost.get(0)), *callers[-2:]]


def _abandoned(job: Job, sides: list[Side], position: int, notes: list[str], sources: Sources) -> Finding:
    side, line = sides[-1], sides[-1].line
    absent = {rank: _whereabouts(holder(job, line.group.world, rank), line, rank) for rank in line.absent(position)}
    gone = {rank: where for rank, where in absent.items() if where} or dict.fromkeys(absent, ((), "did not come"))
    first_gone, world = next(iter(gone), -1), line.group.world
    # A test that the absent rank has passed for other calls, such as that for `__main__`, does not explain this one.
    earlier = [*line.distinct_calls(first_gone), *world.whole.meeting.distinct_calls(first_gone)]
    elsewhere = [call.spot for call in earlier if call.spot.frames[:1] != side.call.spot.frames[:1]]
    tests = own_tests(side, *dict.fromkeys(elsewhere))
    waiting = [rank for each in sides for rank in each.ranks]
    verb = "never do"
    if line.kind == "channel":
        verb = "never receive it" if side.call.signature.operation == "send" else "never send"
    summary = f"{wording.do(waiting, wording.doing(side.call, line.group))}, and {wording.do(gone, verb)}"
    sites = _guarded_sites(side, tests, sources)
    sites += [sources.site(each.ranks, each.frames) for each in sides[:-1][:MOST_SIDES]]
    sites += [sources.site(ranks, *where) for ranks, where in wording.fold(gone, lambda where: where)[:MOST_SIDES]]
    blamed = waiting if len(waiting) < len(gone) else list(gone)
    return _missing(summary, side, first_gone, tests, sites, notes, blamed)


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
    first, *others = (call.spot for call in row.values())
    if conflict.aspect != "subject" or any(
        subject(first)[:2] != subject(other)[:2] or are_other_metrics(first, other) for other in others
    ):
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
