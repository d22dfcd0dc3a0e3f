"""`deadlock`: a cycle of waits."""

from . import wording
from .divergence import MOST_SIDES, skipped_finding
from .findings import Finding, finding
from .proof import Block
from .sides import Side, in_opposite_arms, own_tests
from .source import Sources


def find_cycle(blocks: dict[int, Block]) -> list[Block]:
    """Follow the waits from each rank until one comes round again. Ranks that only wait for the cycle are left out."""
    done: set[int] = set()
    first_held: dict[int, int | None] = {}  # many ranks may wait for the same ones
    for start in sorted(blocks):
        path: dict[int, Block] = {}
        rank: int | None = start
        while rank is not None and rank not in done and rank not in path:
            path[rank] = blocks[rank]
            on = blocks[rank].on
            if id(on) not in first_held:
                first_held[id(on)] = next((other for other in on if other in blocks), None)
            rank = first_held[id(on)]
        if rank in path:
            cycle = list(path.values())[list(path).index(rank) :]
            first = min(range(len(cycle)), key=lambda at: cycle[at].operation.rank)
            return cycle[first:] + cycle[:first]
        done.update(path)
    return []


def cycle_finding(cycle: list[Block], blocks: dict[int, Block], sources: Sources) -> Finding:
    sides = [
        Side([block.operation.rank], call, *block.operation[::2]) for block in cycle if (call := block.operation.call)
    ]
    if skipped := _skipped(sides):
        return skipped_finding(skipped, [side for side in sides if side is not skipped], [], sources)
    order = [side.ranks[0] for side in sides]
    links = [f"rank {rank} for rank {awaited}" for rank, awaited in zip(order, [*order[1:], order[0]], strict=True)]
    operations = {side.call.signature.operation for side in sides}
    calls = " and ".join(f"`{name}()`" for name in sorted(operations))
    if operations in ({"send"}, {"recv"}):
        other = "receive" if "send" in operations else "send"
        summary = f"{wording.ranks(order)} each wait in {calls}, so none gets to {other}"
        help = "post both directions at once with `batch_isend_irecv`, or let one side receive before it sends"
    elif any(side.line.kind == "channel" for side in sides):
        summary = f"{wording.ranks(order)} wait for each other in {calls}"
        help = "put each `send` and its `recv` in the same order on both ranks, with the same group and tag"
    else:
        summary = f"{wording.ranks(order)} wait for each other in collectives on different groups"
        help = "use the groups in the same order on every rank"
    notes = ["who waits for whom: " + ", ".join(links[:MOST_SIDES]) + (", …" if len(links) > MOST_SIDES else "")]
    if behind := set(blocks) - set(order):
        notes.append(f"{wording.do(behind, 'wait')} behind them")
    labels = {
        side.ranks[0]: (side.frames, f"waits in {wording.activity(side.call, side.line.group)}") for side in sides
    }
    if len(sides) > MOST_SIDES:
        labels = {side.ranks[0]: (side.frames, f"waits in `{side.call.signature.operation}()`") for side in sides}
    sites = [sources.site(ranks, *place) for ranks, place in wording.fold(labels, lambda place: place)[:MOST_SIDES]]
    return finding("deadlock", summary, help, sites, notes, blamed=order if behind else [])


def _skipped(sides: list[Side]) -> Side | None:
    """The side whose collective the other has passed by: that is a missing collective, whatever the groups."""
    if len(sides) != 2 or in_opposite_arms(sides[0], sides[1]):
        return None
    for side, other in (sides, sides[::-1]):
        if side.line.kind == "creation" and other.line.kind != "creation":
            return side
    for side, other in (sides, sides[::-1]):  # one rank is still training, and the other has gone on
        if side.call.spot.purpose in wording.PURPOSES and other.call.spot.purpose not in (*wording.PURPOSES, "step"):
            return side
    for side, other in (sides, sides[::-1]):
        if side.line.kind == "collective" and own_tests(side, other.call.spot) and not own_tests(other, side.call.spot):
            return side
    return None
