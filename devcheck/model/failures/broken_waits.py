"""Waits that nobody answered and that are over: the rank raised, was killed, or its backend let it pass."""

from ..job import Job
from ..ranks import process_of
from ..waits.needs import has_gone, need, role
from ..waits.proof import StuckWait
from ..world import Operation, OpSequence, Process, World
from .deaths import Death


def broken_waits(
    job: Job, world: World, deaths: list[Death], blocked: set[int], status: int | None
) -> dict[int, StuckWait]:
    dead = {death.process for death in deaths}
    found: dict[int, StuckWait] = {}
    answers: dict[tuple, tuple[tuple[int, ...], bool]] = {}
    for rank, process in world.ranks.items():
        # A wait that raised is the program's own affair if it then runs to a good end.
        if process.trouble.failed and process.world is world:
            operations = process.trouble.failed if process in dead or (status and process.is_over) else []
        elif process.is_over or rank in world.whole.left:
            operations = _unanswered(world, process, rank)
        else:
            operations = []
        for operation in operations:
            needed, key = need(operation).ranks, (role(operation), process.trouble.timed_out)
            if key not in answers:
                answers[key] = (
                    tuple(other for other in needed if _went_first(job, operation.sequence, other, process)),
                    not operation.sequence.group.has_others
                    and all(
                        other in blocked or (other in world.ranks and world.ranks[other].trouble.failed)
                        for other in needed
                    ),
                )
            gone, peers_held = answers[key]
            if gone or (
                process.trouble.failed
                and (peers_held if needed else operation.sequence.conflict_at(operation.position))
            ):
                found.setdefault(rank, StuckWait(operation, gone or needed))
    return found


def _went_first(job: Job, sequence: OpSequence, rank: int, waiter: Process) -> bool:
    """A slow rank that its launcher ends after the waiter's timeout was not missing."""
    peer = process_of(job, sequence.group.world, rank)
    return has_gone(job, sequence, rank) and not (
        waiter.trouble.timed_out and peer and peer.ending.end and not peer.ending.exit
    )


def _unanswered(world: World, process: Process, rank: int) -> list[Operation]:
    last_waits = process.state.waits if process.state and not process.ending.exit else []
    launches = process.state.launches if process.state and not process.ending.exit else []
    waited = process.operations_of(op_id for wait in last_waits for op_id in wait.op_ids)
    waited += process.operations_of(op_id for launch in launches if launch.observed for op_id in launch.op_ids)
    sequences = [
        sequence
        for sequence, _ in process.trace.sequences.values()
        if sequence.group.world is world and sequence.kind == "collective"
    ]
    firsts = [Operation(sequence, rank, sequence.checked) for sequence in sequences if sequence.broken_at is None]
    return [each for each in waited if each.sequence.group.world is world] + [each for each in firsts if each.call]
