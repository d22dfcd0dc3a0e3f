"""Long waits that nothing proves endless, and the ranks that are late for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from . import wording
from .job import Job
from .needs import has_gone, need
from .proof import Block
from .records import Stack
from .seats import holder
from .world import Operation, Process, World

NOTABLE_S = 0.3
FINAL_S = 0.2  # what is seen this close to a timeout may already follow from it
REPORTING_S = 1.2  # a rank whose host runs on tells of its launches once a second
MOST_TRACKED, MOST_KEPT = 4, 16  # rows at once, and in all
DEFAULT_TIMEOUTS_S = {True: 600.0, False: 1800.0}  # NCCL's and gloo's

SILENT = "was last seen here; it is stopped, or holds the GIL"

Place = tuple[Stack, str]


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
    blocks: Mapping[int, Block]  # if it was proved endless
    ended: set[Process]  # the ranks that had ended or raised by then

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
    tickets = [ticket for wait in state.waits for ticket in wait.tickets] + (state.host.launching if state.host else [])
    if operations := process.operations_of(tickets):
        operation = next((each for each in operations if each.line.absent(each.position)), operations[-1])
        own = next((wait.timeout for wait in state.waits if wait.timeout), None)
        return Awaited(operation, state.still_s, state.still_s, timeout_of(operation, own))
    return None


def timeout_of(operation: Operation, own: float | None = None) -> float:
    call, group = operation.call, operation.line.group
    return own or (call and call.signature.timeout) or group.timeouts.get(operation.rank) or default_timeout(operation)


def default_timeout(operation: Operation) -> float:
    return DEFAULT_TIMEOUTS_S[operation.line.on_stream or operation.line.group.backend.startswith("nccl")]


def waits_in(world: World) -> dict[int, Awaited]:
    present = (item for item in world.ranks.items() if item[1].world is world and not item[1].is_silent)
    return world.remember(("waits", world), lambda: {rank: wait for rank, each in present if (wait := awaited(each))})


def late_ranks(job: Job, wait: Awaited) -> list[int]:
    """Those that hold up this wait and that nobody holds up in turn, through any number of groups."""
    world = wait.operation.line.group.world
    waits = {rank: each for rank, each in waits_in(world).items() if 2 * each.age_s >= wait.age_s}
    late, rows, seen = set(), [wait.operation], {wait.operation[::2]}
    while rows:
        line, _, position = operation = rows.pop()
        lacking = set(need(operation).ranks)
        for rank in line.members:
            process, theirs = holder(job, world, rank), waits.get(rank)
            if theirs and (rank in lacking or line.on_stream):  # on NCCL it may be queued behind that one
                rows += [theirs.operation] * (theirs.operation[::2] not in seen)
                seen.add(theirs.operation[::2])
            elif rank in lacking:
                is_seen = process is not None or world.is_local(rank)
                late.update([rank] * (is_seen and not has_gone(job, line, rank)))
            elif process and process.is_silent and not process.is_over:
                late.add(rank)
    return sorted(late)


def place_of(process: Process | None) -> Place:
    if process is None:
        return (), "has not been started"
    state = process.state
    if process.is_over:
        return (), "has exited"
    if process.last_call and process.now is None and (process.is_silent or not state):  # that is the later news
        return process.last_call.spot.frames, SILENT if process.is_silent else "was last seen here"
    if not state:
        return (), "has not reported yet"
    if process.is_silent:
        return state.frames, SILENT
    if wait := awaited(process):
        return state.frames, f"waits in {activity(wait.operation)}"
    deeper = state.innermost and state.innermost not in state.frames[:1]
    return state.frames, f"is in `{state.innermost.function}()`" if state.innermost and deeper else "is here"


def activity(operation: Operation) -> str:
    return wording.activity(operation.call, operation.line.group) if operation.call else "a collective"


def track(job: Job, world: World, blocks: Mapping[int, Block]) -> None:
    """Remember the waits that are nearest to their timeouts: afterwards the late ranks have moved on, or are dead."""
    rows: dict[tuple, list[Awaited]] = {}
    for wait in sorted(waits_in(world).values(), key=lambda wait: wait.timeout_s - wait.age_s):
        if wait.age_s >= NOTABLE_S:
            rows.setdefault(wait.operation[::2], []).append(wait)
    for row, waits in list(rows.items())[:MOST_TRACKED]:
        first, known = waits[0], world.delays.pop(row, None)
        nearest = max(known.wait, first, key=lambda wait: wait.age_s - wait.timeout_s) if known else first
        if known and nearest.age_s > nearest.timeout_s - FINAL_S:
            known.wait = nearest
            world.delays[row] = known
            continue
        late = {rank: place_of(holder(job, world, rank)) for rank in late_ranks(job, first)}
        ended = {each for each in world.ranks.values() if each.is_over or each.crash}
        world.delays[row] = Delay(first, [each.operation.rank for each in waits], late, blocks, ended)
    for row, delay in list(world.delays.items())[:-MOST_KEPT]:
        if not delay.is_due:
            del world.delays[row]
