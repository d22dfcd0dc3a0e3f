"""Long waits that nothing proves endless, and the ranks that are late for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...protocol.values import Stack
from ..job import Job
from ..ranks import process_of
from ..world import Collective, Operation, Process, World
from .needs import has_gone, need
from .proof import StuckWait

NOTABLE_S = 0.3
FINAL_S = 0.2  # what is seen this close to a timeout may already follow from it
REPORTING_S = 1.2  # a rank whose host runs on tells of its launches once a second
MOST_TRACKED, MOST_KEPT = 4, 16  # collectives at once, and in all
DEFAULT_TIMEOUTS_S = {True: 600.0, False: 1800.0}  # NCCL's and gloo's


class Place(NamedTuple):
    """Where a rank is."""

    kind: Literal["unstarted", "exited", "unreported", "last-seen", "silent", "waiting", "running"]
    frames: Stack = ()
    operation: Operation | None = None  # that it waits for
    function: str = ""  # that it runs, below the user's line


class Awaited(NamedTuple):
    operation: Operation
    waited_s: float
    age_s: float  # on NCCL the timeout runs from the launch, whatever the host does meanwhile
    timeout_s: float


@dataclass
class Delay:
    """A long wait, as it was last seen before its timeout."""

    wait: Awaited
    waiters: list[int]
    late: dict[int, Place]
    stuck_waits: Mapping[int, StuckWait]  # if it was proved endless
    ended: set[Process]  # the ranks that had ended or raised by then
    unfinished: Sequence[int] = ()  # the ranks that waited in what other members had completed

    @property
    def is_due(self) -> bool:
        return self.wait.age_s > self.wait.timeout_s - REPORTING_S


def awaited(process: Process) -> Awaited | None:
    """The operation that a process waits for now."""
    state = process.now
    if state is None:
        return None
    for launch in state.launches:
        operations = process.operations_in(launch)
        lacking = next((each for each in operations if need(each).all_of), None)
        if operation := lacking or (operations[0] if launch.observed and operations else None):
            waited_s = state.time - max(launch.time, process.quiet_since)
            return Awaited(operation, waited_s, state.time - launch.time, timeout_of(operation, launch.timeout))
    op_ids = [*(op_id for wait in state.waits for op_id in wait.op_ids), *(state.host.launching if state.host else ())]
    if operations := process.operations_of(op_ids):
        operation = next((each for each in operations if each.sequence.absent(each.position)), operations[-1])
        own = next((wait.timeout for wait in state.waits if wait.timeout), None)
        return Awaited(operation, state.still_s, state.still_s, timeout_of(operation, own))
    return None


def timeout_of(operation: Operation, own: float | None = None) -> float:
    call, group = operation.call, operation.sequence.group
    return own or (call and call.signature.timeout) or group.timeouts.get(operation.rank) or default_timeout(operation)


def default_timeout(operation: Operation) -> float:
    """0 where the records name no backend, as those from a log do not."""
    backend = operation.sequence.group.backend
    return DEFAULT_TIMEOUTS_S[operation.sequence.on_stream or backend.startswith("nccl")] if backend else 0


def waits_in(world: World) -> dict[int, Awaited]:
    present = (item for item in world.ranks.items() if item[1].world is world and not item[1].is_silent)
    return world.remember(("waits", world), lambda: {rank: wait for rank, each in present if (wait := awaited(each))})


def late_ranks(job: Job, wait: Awaited) -> list[int]:
    """Those that hold up this wait and that nobody holds up in turn, through any number of groups."""
    world = wait.operation.world
    waits = {rank: each for rank, each in waits_in(world).items() if 2 * each.age_s >= wait.age_s}
    late, todo, seen = set(), [wait.operation], {wait.operation.collective}
    while todo:
        sequence, _, position = operation = todo.pop()
        lacking = set(need(operation).ranks)
        for rank in sequence.members:
            process, theirs = process_of(job, world, rank), waits.get(rank)
            if theirs and (rank in lacking or sequence.on_stream):  # on NCCL it may be queued behind that one
                todo += [theirs.operation] * (theirs.operation.collective not in seen)
                seen.add(theirs.operation.collective)
            elif rank in lacking:
                is_seen = process is not None or world.is_local(rank)
                late.update([rank] * (is_seen and not has_gone(job, sequence, rank)))
            elif process and process.is_silent and not process.is_over:
                late.add(rank)
    return sorted(late)


def place_of(process: Process | None) -> Place:
    if process is None or process.is_over:
        return Place("exited" if process else "unstarted")
    state, last_call = process.state, process.trace.last_call
    if last_call and process.now is None and (process.is_silent or not state):  # that is the later news
        return Place("silent" if process.is_silent else "last-seen", last_call.call_site.frames)
    if not state:
        return Place("unreported")
    if process.is_silent:
        return Place("silent", state.frames)
    if wait := awaited(process):
        return Place("waiting", state.frames, wait.operation)
    is_deeper = state.innermost not in state.frames[:1]
    return Place("running", state.frames, function=state.innermost.function if state.innermost and is_deeper else "")


class Delays(dict[Collective, Delay]):
    """A world's latest long waits. After a timeout the late ranks have moved on, or are dead."""

    def track(self, job: Job, world: World, stuck_waits: Mapping[int, StuckWait]) -> None:
        """Remember the waits that are nearest to their timeouts."""
        collectives: dict[Collective, list[Awaited]] = {}
        for wait in sorted(waits_in(world).values(), key=lambda wait: wait.timeout_s - wait.age_s):
            if wait.age_s >= NOTABLE_S:
                collectives.setdefault(wait.operation.collective, []).append(wait)
        for collective, waits in list(collectives.items())[:MOST_TRACKED]:
            first, known = waits[0], self.pop(collective, None)
            nearest = max(known.wait, first, key=lambda wait: wait.age_s - wait.timeout_s) if known else first
            if known and nearest.age_s > nearest.timeout_s - FINAL_S:
                known.wait = nearest
                self[collective] = known
                continue
            late = {rank: place_of(process_of(job, world, rank)) for rank in late_ranks(job, first)}
            ended = {each for each in world.ranks.values() if each.ending.first}
            self[collective] = Delay(first, [each.operation.rank for each in waits], late, stuck_waits, ended)
        for collective, delay in list(self.items())[:-MOST_KEPT]:
            if not delay.is_due:
                del self[collective]
