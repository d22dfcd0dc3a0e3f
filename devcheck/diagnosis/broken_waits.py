"""Waits that nobody answered and that are over: the rank raised, was killed, or its backend let it pass."""

from .crashes import Death
from .job import Job
from .lines import Line
from .needs import has_gone, need, role
from .proof import Block
from .seats import holder
from .world import Operation, Process, World


def broken_waits(
    job: Job, world: World, deaths: list[Death], blocked: set[int], status: int | None
) -> dict[int, Block]:
    dead = {death.process for death in deaths}
    found: dict[int, Block] = {}
    answers: dict[tuple, tuple[tuple[int, ...], bool]] = {}
    for rank, process in world.ranks.items():
        # A wait that raised is the program's own affair if it then runs to a good end.
        if process.failed and process.world is world:
            operations = process.failed if process in dead or (status and process.is_over) else []
        elif process.is_over or rank in world.whole.left:
            operations = _unanswered(world, process, rank)
        else:
            operations = []
        for operation in operations:
            needed, key = need(operation).ranks, (role(operation), process.timed_out)
            if key not in answers:
                answers[key] = (
                    tuple(other for other in needed if _went_first(job, operation.line, other, process)),
                    all(other in blocked or (other in world.ranks and world.ranks[other].failed) for other in needed),
                )
            gone, peers_held = answers[key]
            if gone or (process.failed and (peers_held if needed else operation.line.conflict_at(operation.position))):
                found.setdefault(rank, Block(operation, gone or needed))
    return found


def _went_first(job: Job, line: Line, rank: int, waiter: Process) -> bool:
    """A slow rank that its launcher ends after the waiter's timeout was not missing."""
    peer = holder(job, line.group.world, rank)
    return has_gone(job, line, rank) and not (waiter.timed_out and peer and peer.end and not peer.exit)


def _unanswered(world: World, process: Process, rank: int) -> list[Operation]:
    last_waits = process.state.waits if process.state and not process.exit else []
    launches = process.state.launches if process.state and not process.exit else []
    waited = process.operations_of(ticket for wait in last_waits for ticket in wait.tickets)
    waited += process.operations_of(ticket for launch in launches if launch.observed for ticket in launch.tickets)
    lines = [line for line, _ in process.lanes.values() if line.group.world is world and line.kind == "collective"]
    firsts = [Operation(line, rank, line.checked) for line in lines if line.broken_at is None]
    return [each for each in waited if each.line.group.world is world] + [each for each in firsts if each.call]
