"""`missing-collective`: some ranks have passed a collective by, or have gone."""

from ...frameworks.registry import ACTIVITIES
from ...model.job import Job
from ...model.ranks import process_of
from ...model.scripts import Scripts, Site
from ...model.world import Collective, Group, OpSequence, Process
from ...protocol.values import Branch, Stack
from .. import wording
from ..findings import Code, Finding
from . import remedies
from .sides import MOST_SIDES, Side, own_tests

MISSING_COLLECTIVE = Code("missing-collective", "error")


def skipped_finding(extra: Side, others: list[Side], notes: list[str], scripts: Scripts) -> Finding:
    skipping = [rank for side in others for rank in side.ranks]
    summary = f"{wording.do(extra.ranks, wording.doing(extra.call, extra.group))}, and "
    summary += wording.do(skipping, "never do")
    tests = own_tests(extra, *(side.call.call_site for side in others))
    sites = _guarded_sites(extra, tests, scripts)
    sites += [
        scripts.site(side.ranks, side.frames, f"went on to {wording.activity(side.call, side.group)}")
        for side in others[:MOST_SIDES]
    ]
    sites += _left_loop(extra, skipping, scripts)
    blamed = wording.minority({**dict.fromkeys(skipping, False), **dict.fromkeys(extra.ranks, True)})
    return _missing(summary, extra, skipping[0], tests, sites, notes, blamed)


def _missing(
    summary: str, side: Side, absent: int, tests: list[Branch], sites: list[Site], notes: list[str], blamed: list[int]
) -> Finding:
    is_known = side.is_known_to(absent)
    help = remedies.for_missing(side.call, is_conditional=bool(tests), is_known=is_known)
    is_training = side.call.call_site.purpose in (*ACTIVITIES, "step") and is_known
    return MISSING_COLLECTIVE(summary, help, sites, notes + _progress(side.group) * is_training, blamed=blamed)


def _progress(group: Group | None) -> list[str]:
    """How far each rank has come in its training, where they differ."""
    ranks = {rank: group.world.ranks[rank] for rank in group.members if rank in group.world.ranks} if group else {}
    seen = {rank: process.ending.exit or process.now for rank, process in ranks.items()}
    counts = {rank: (each.forwards, each.steps) for rank, each in seen.items() if each}
    for at, verb, noun in ((1, "took", "optimizer step"), (0, "ran", "training forward")):
        sides = wording.fold({rank: each[at] for rank, each in counts.items()}, int)[: wording.MOST_VALUES]
        if len(sides) > 1:
            return [", ".join(f"{wording.ranks(ranks)} {verb} {wording.count(count, noun)}" for ranks, count in sides)]
    return []


def _left_loop(side: Side, absent: list[int], scripts: Scripts) -> list[Site]:
    """Where the absent ranks left the pass over their data that this side is still in."""
    ranks = side.group.world.ranks if side.group else {}
    ends = {rank: end for rank in [*side.ranks, *absent] if rank in ranks and (end := ranks[rank].trace.pass_end)}
    passes = max((ends[rank].number for rank in side.ranks if rank in ends), default=0)
    ahead = {rank: end for rank, end in ends.items() if end.number == passes + 1 and end.frames}
    folded = wording.fold(ahead, lambda end: (end.frames, end.batches)) if ahead and side.is_known_to(absent[0]) else []
    return [
        scripts.site(ranks, end.frames, f"left the loop here, after {wording.count(end.batches, 'batch')}")
        for ranks, end in folded[:MOST_SIDES]
    ]


def _guarded_sites(side: Side, tests: list[Branch], scripts: Scripts) -> list[Site]:
    """The call, and the tests that keep other ranks from it, in the same function or in its callers."""
    outermost = {test.depth: test.line for test in tests}  # in each frame
    callers = [
        scripts.site(side.ranks, side.frames[depth:], "gets there from here", line)
        for depth, line in outermost.items()
        if depth
    ]
    return [scripts.site(side.ranks, side.frames, since=outermost.get(0)), *callers[-2:]]


def abandoned_finding(
    job: Job, sides: list[Side], collective: Collective, notes: list[str], scripts: Scripts
) -> Finding:
    side, (sequence, position) = sides[-1], collective
    absent = {
        rank: _whereabouts(process_of(job, sequence.group.world, rank), sequence, rank)
        for rank in sequence.absent(position)
    }
    gone = {rank: where for rank, where in absent.items() if where} or dict.fromkeys(absent, ((), "did not come"))
    first_gone, world = next(iter(gone), -1), sequence.group.world
    # A test that the absent rank has passed for other calls, such as that for `__main__`, does not explain this one.
    earlier = [*sequence.distinct_calls(first_gone), *world.whole.meeting.distinct_calls(first_gone)]
    elsewhere = [call.call_site for call in earlier if call.call_site.frames[:1] != side.call.call_site.frames[:1]]
    tests = own_tests(side, *dict.fromkeys(elsewhere))
    waiting = [rank for each in sides for rank in each.ranks]
    verb = "never do"
    if sequence.kind == "channel":
        verb = "never receive it" if side.call.signature.operation == "send" else "never send"
    summary = f"{wording.do(waiting, wording.doing(side.call, sequence.group))}, and {wording.do(gone, verb)}"
    sites = _guarded_sites(side, tests, scripts)
    sites += [scripts.site(each.ranks, each.frames) for each in sides[:-1][:MOST_SIDES]]
    sites += [scripts.site(ranks, *where) for ranks, where in wording.fold(gone, lambda where: where)[:MOST_SIDES]]
    sites += _left_loop(side, list(gone), scripts)
    blamed = waiting if len(waiting) < len(gone) else list(gone)
    return _missing(summary, side, first_gone, tests, sites, notes, blamed)


def _whereabouts(process: Process | None, sequence: OpSequence, rank: int) -> tuple[Stack, str] | None:
    left = sequence.group.left.get(rank) or sequence.group.world.whole.left.get(rank)
    if left and left.frames and left.entry:
        return left.frames, "went on to `destroy_process_group()`"
    if process and process.now and process.now.joining:
        return process.now.frames, "waits for that process to exit"
    if process is None or not (left or process.is_over):
        return None
    if process.ending.exit and process.ending.exit.frames:
        return process.ending.exit.frames, "exited"
    before = sequence.call(rank, sequence.count(rank) - 1) if sequence.count(rank) else None
    return (
        (before.call_site.frames, "finished; this was its last collective") if before else ((), "finished without it")
    )
