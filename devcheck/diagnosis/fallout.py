"""Which came first: a rank's death, or the collective that went wrong."""

import math

from . import wording
from .crashes import Death
from .lines import Line
from .proof import Block
from .transport import is_transport_error
from .world import World

UNWINDING_ROWS = 8  # a rank that has issued more than this under one exception has handled it


def hidden_errors(world: World, line: Line, position: int) -> list[Death]:
    """Exceptions on their way up, whose `finally` or `except` is stuck in this row."""
    row = line.row(position)
    errors = {rank: call.spot.unwinding for rank, call in row.items() if call.spot.unwinding}
    errors.update(
        {
            rank: spot.unwinding
            for rank in line.absent(position)
            if (spot := world.whole.left.get(rank)) and spot.unwinding
        }
    )
    if len(errors) == len(line.members):
        return []
    deaths = []
    for rank, failure in errors.items():
        earlier = line.call(rank, position - UNWINDING_ROWS) if position >= UNWINDING_ROWS else None
        if not is_transport_error(failure) and not (earlier and earlier.spot.unwinding == failure):
            hidden_by = wording.activity(row[rank]) if rank in row else ""
            deaths.append(Death(world.ranks[rank], 0, failure, hidden_by=hidden_by))
    return deaths


def follows_from(death: Death, clashes: list[tuple[Line, int]], held: dict[int, Block]) -> bool:
    """Whether a rank died of a collective that had already gone wrong."""
    rank = death.process.rank
    if rank is None:
        return False
    if rank in held and (death.failure is None or death.process.failed):
        return death.failure is not None or death.is_orderly or not _killed_first(death, held)
    for line, position in clashes:
        call, conflict = line.call(rank, position), line.conflict_at(position)
        same_line = call and death.failure and death.failure.frames[:1] == call.spot.frames[:1]
        if call and (
            same_line or (conflict and conflict.fatal) or line.in_step_at < position and death.failure is None
        ):
            return True
    return False


def _killed_first(death: Death, held: dict[int, Block]) -> bool:
    """A rank that is killed while it waits is the cause, unless the rank that it waited for had gone before."""
    block = held[death.process.rank or 0]
    world = block.operation.line.group.world
    firsts, _ = world.remember(("first ends", id(block.on)), lambda: (_first_ends(world, block.on), block.on))
    return firsts.get(death.process.node, -math.inf) > death.time


def _first_ends(world: World, ranks: tuple[int, ...]) -> dict[str, float]:
    """By node, as each has its own clock. It is minus infinity while one of them lives."""
    firsts: dict[str, float] = {}
    for peer in filter(None, map(world.ranks.get, ranks)):
        end = peer.crash or peer.exit or peer.end
        firsts[peer.node] = min(end.time if end else -math.inf, firsts.get(peer.node, math.inf))
    return firsts
