"""Waits that can never end: a cycle is a `deadlock`, and a chain ends at a rank that has gone."""

from collections.abc import Iterator

from ...frameworks.registry import ACTIVITIES
from ...model.ranks import process_of
from ...model.scripts import Scripts
from ...model.views import WorldView
from ...model.waits.needs import has_gone
from ...model.waits.proof import StuckWait
from .. import wording
from ..findings import Code, Finding
from ..registry import Conclusion, Stage, check
from .divergence import divergence
from .missing import skipped_finding
from .sides import MOST_SIDES, Side, in_opposite_arms, own_tests

DEADLOCK = Code("deadlock", "error")


@check(Stage.WAIT, supersedes=["timeouts"])
def endless_waits(view: WorldView) -> Iterator[Conclusion]:
    if cycle := _find_cycle(view.unanswered):
        found = Conclusion(
            _cycle_finding(cycle, view.unanswered, view.scripts), collective=cycle[0].operation.collective
        )
    else:
        # The others only wait for the ranks that wait for one that has gone.
        roots = [
            each.operation for each in view.distinct_unanswered if any(_is_root(view, each, rank) for rank in each.on)
        ]
        if not roots:
            return
        found = divergence(view, min(roots, key=lambda operation: (operation.position, operation.rank)).collective)
    found.rests_on_waits = not view.broken_off
    yield found


def _is_root(view: WorldView, wait: StuckWait, rank: int) -> bool:
    process = process_of(view.job, view.world, rank)
    is_joining = bool(process and process.now and process.now.joining)
    has_waited = rank in view.unanswered or bool(process and process.trouble.timed_out and process.trouble.failed)
    return not has_waited and (is_joining or has_gone(view.job, wait.operation.sequence, rank))


def _find_cycle(stuck_waits: dict[int, StuckWait]) -> list[StuckWait]:
    """Follow the waits from each rank until one comes round again. Ranks that only wait for the cycle are left out."""
    done: set[int] = set()
    first_held: dict[int, int | None] = {}  # many ranks may wait for the same ones
    for start in sorted(stuck_waits):
        path: dict[int, StuckWait] = {}
        rank: int | None = start
        while rank is not None and rank not in done and rank not in path:
            path[rank] = stuck_waits[rank]
            on = stuck_waits[rank].on
            if id(on) not in first_held:
                first_held[id(on)] = next((other for other in on if other in stuck_waits), None)
            rank = first_held[id(on)]
        if rank in path:
            cycle = list(path.values())[list(path).index(rank) :]
            first = min(range(len(cycle)), key=lambda at: cycle[at].operation.rank)
            return cycle[first:] + cycle[:first]
        done.update(path)
    return []


def _cycle_finding(cycle: list[StuckWait], stuck_waits: dict[int, StuckWait], scripts: Scripts) -> Finding:
    sides = [
        Side([stuck_wait.operation.rank], call, *stuck_wait.operation.collective)
        for stuck_wait in cycle
        if (call := stuck_wait.operation.call)
    ]
    if skipped := _skipped(sides):
        return skipped_finding(skipped, [side for side in sides if side is not skipped], [], scripts)
    order = [side.ranks[0] for side in sides]
    links = [f"rank {rank} for rank {awaited}" for rank, awaited in zip(order, [*order[1:], order[0]], strict=True)]
    operations = {side.call.signature.operation for side in sides}
    calls = " and ".join(f"`{name}()`" for name in sorted(operations))
    if operations in ({"send"}, {"recv"}):
        other = "receive" if "send" in operations else "send"
        summary = f"{wording.ranks(order)} each wait in {calls}, so none gets to {other}"
        help = "post both directions at once with `batch_isend_irecv`, or let one side receive before it sends"
    elif any(side.kind == "channel" for side in sides):
        summary = f"{wording.ranks(order)} wait for each other in {calls}"
        help = "put each `send` and its `recv` in the same order on both ranks, with the same group and tag"
    else:
        summary = f"{wording.ranks(order)} wait for each other in collectives on different groups"
        help = "use the groups in the same order on every rank"
    notes = ["who waits for whom: " + ", ".join(links[:MOST_SIDES]) + (", …" if len(links) > MOST_SIDES else "")]
    if behind := set(stuck_waits) - set(order):
        notes.append(f"{wording.do(behind, 'wait')} behind them")
    labels = {side.ranks[0]: (side.frames, f"waits in {wording.activity(side.call, side.group)}") for side in sides}
    if len(sides) > MOST_SIDES:
        labels = {side.ranks[0]: (side.frames, f"waits in `{side.call.signature.operation}()`") for side in sides}
    sites = [scripts.site(ranks, *place) for ranks, place in wording.fold(labels, lambda place: place)[:MOST_SIDES]]
    return DEADLOCK(summary, help, sites, notes, blamed=order if behind else [])


def _skipped(sides: list[Side]) -> Side | None:
    """The side whose collective the other has passed by: that is a missing collective, whatever the groups."""
    if len(sides) != 2 or in_opposite_arms(sides[0], sides[1]):
        return None
    for side, other in (sides, sides[::-1]):
        if side.kind == "creation" and other.kind != "creation":
            return side
    for side, other in (sides, sides[::-1]):  # one rank is still training, and the other has gone on
        if side.call.call_site.purpose in ACTIVITIES and other.call.call_site.purpose not in (*ACTIVITIES, "step"):
            return side
    for side, other in (sides, sides[::-1]):
        if (
            side.kind == "collective"
            and own_tests(side, other.call.call_site)
            and not own_tests(other, side.call.call_site)
        ):
            return side
    return None
