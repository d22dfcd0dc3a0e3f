"""Which came first: a rank's death, or the collective that went wrong."""

import math

from ..waits.proof import StuckWait
from ..world import Collective, World
from .deaths import Death
from .transport import is_transport_error

UNWINDING_CALLS = 8  # a rank that has issued more than this under one exception has handled it


def hidden_errors(collective: Collective) -> list[Death]:
    """Exceptions on their way up, whose `finally` or `except` is stuck in this collective."""
    (sequence, position), world = collective, collective.sequence.group.world
    by_rank = sequence.by_rank(position)
    errors = {rank: call.call_site.unwinding for rank, call in by_rank.items() if call.call_site.unwinding}
    errors.update(
        {
            rank: call_site.unwinding
            for rank in sequence.absent(position)
            if (call_site := world.whole.left.get(rank)) and call_site.unwinding
        }
    )
    if len(errors) == len(sequence.members):
        return []
    deaths = []
    for rank, failure in errors.items():
        earlier = sequence.call(rank, position - UNWINDING_CALLS) if position >= UNWINDING_CALLS else None
        if not is_transport_error(failure) and not (earlier and earlier.call_site.unwinding == failure):
            deaths.append(Death(world.ranks[rank], 0, failure, hidden_by=by_rank.get(rank)))
    return deaths


def follows_from(death: Death, clashes: list[Collective], held: dict[int, StuckWait]) -> bool:
    """Whether a rank died of a collective that had already gone wrong."""
    rank = death.process.rank
    if rank is None:
        return False
    if rank in held and (death.failure is None or death.process.trouble.failed):
        return death.failure is not None or death.is_orderly or not _killed_first(death, held)
    for sequence, position in clashes:
        call, conflict = sequence.call(rank, position), sequence.conflict_at(position)
        same_line = call and death.failure and death.failure.frames[:1] == call.call_site.frames[:1]
        if call and (
            same_line or (conflict and conflict.fatal) or sequence.in_step_at < position and death.failure is None
        ):
            return True
    return False


def _killed_first(death: Death, held: dict[int, StuckWait]) -> bool:
    """A rank that is killed while it waits is the cause, unless the rank that it waited for had gone before."""
    stuck_wait = held[death.process.rank or 0]
    world = stuck_wait.operation.world
    firsts, _ = world.remember(
        ("first ends", id(stuck_wait.on)), lambda: (_first_ends(world, stuck_wait.on), stuck_wait.on)
    )
    return firsts.get(death.process.node, -math.inf) > death.time


def _first_ends(world: World, ranks: tuple[int, ...]) -> dict[str, float]:
    """By node, as each has its own clock. It is minus infinity while one of them lives."""
    firsts: dict[str, float] = {}
    for peer in filter(None, map(world.ranks.get, ranks)):
        end = peer.ending.first
        firsts[peer.node] = min(end.time if end else -math.inf, firsts.get(peer.node, math.inf))
    return firsts
