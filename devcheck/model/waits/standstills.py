"""Who waits for whom, and which of those waits can never end."""

from dataclasses import dataclass, field

from ...protocol.state import Wait
from ..job import Job
from ..ranks import process_of
from ..world import Operation, Process, World
from .delays import DEFAULT_TIMEOUTS_S, default_timeout
from .proof import Proof, StuckWait


@dataclass
class Standstill:
    stuck_waits: dict[Process, list[StuckWait]] = field(default_factory=dict)  # one for each waiting thread
    joins: set[Process] = field(default_factory=set)  # these wait for a stuck child to exit
    undoable: str = ""  # how the program may still get out
    may_end_soon: str = ""  # how it may within a few seconds, and not after

    @property
    def processes(self) -> set[Process]:
        return {*self.stuck_waits, *self.joins}


def standstills(job: Job) -> tuple[dict[World, Standstill], set[Process]]:
    """Also the suspects: ranks that are stuck if their hosts, which stand still, are waiting for their GPUs."""
    stuck = Proof(job, suspecting=True).stuck_waits()
    suspects = {each for each in stuck if each.now and each.now.is_suspect}
    if suspects:
        stuck = Proof(job, suspecting=False).stuck_waits()
    found: dict[World, Standstill] = {}
    for process, stuck_waits in stuck.items():
        if stuck_waits:
            found.setdefault(stuck_waits[0].operation.world, Standstill()).stuck_waits[process] = stuck_waits
    for world, standstill in found.items():
        standstill.joins = {each for each, stuck_waits in stuck.items() if not stuck_waits and each.world is world}
        ways_out = (_way_out(job, each, stuck[each]) for each in [*standstill.stuck_waits, *standstill.joins])
        standstill.undoable = next(filter(None, ways_out), "")
        endings = (_early_ending(job, process, stuck_waits) for process, stuck_waits in standstill.stuck_waits.items())
        standstill.may_end_soon = next(filter(None, endings), "")
    return found, suspects


def _way_out(job: Job, process: Process, stuck_waits: list[StuckWait]) -> str:
    """Whether the program would catch an error cannot be seen beforehand, so any error that will be raised counts."""
    state, who = process.now, f"rank {process.rank}"
    assert state is not None
    if process.may_restart:
        return "its launcher may restart it"
    if state.helpers:
        return f"{who} has {state.helpers[0]}"
    if state.alarm:
        return f"{who} has set an alarm"
    deadlines = (each.ending.deadline_s for each in [process, *job.ancestors(process)])
    if deadline := next((each for each in deadlines if each and each < DEFAULT_TIMEOUTS_S[True]), None):
        return f"a parent of {who} waits for it with a timeout of {deadline:g} s"
    for (operation, _), wait in zip(stuck_waits, [*state.waits, None], strict=False):
        if timeout := _raising_timeout(operation, wait):
            return f"{who} has a timeout of {timeout:g} s, which it may catch"
    return ""


def _early_ending(job: Job, process: Process, stuck_waits: list[StuckWait]) -> str:
    for (operation, never), wait in zip(stuck_waits, [*(process.now.waits if process.now else ()), None], strict=False):
        has_ended, has_failed = _fates(job, operation.world, never)
        if has_failed:
            return "a rank has failed, and its parent may start the job again"
        if has_ended and operation.sequence.kind != "creation" and _raises(operation, wait):
            return f"rank {process.rank} may catch the error of the closed connection"
    return ""


def _raises(operation: Operation, wait: Wait | None) -> bool:
    """NCCL raises only while it connects, or when it is told to."""
    return bool(wait and wait.connecting) or not (operation.call and operation.call.signature.aborts)


def _raising_timeout(operation: Operation, wait: Wait | None) -> float | None:
    """One that the user has made shorter than the backend's."""
    call, group = operation.call, operation.sequence.group
    of_group = group.timeouts.get(operation.rank) if _raises(operation, wait) else None
    timeouts = (wait.timeout if wait else None, call.signature.timeout if call else None, of_group)
    return min((each for each in timeouts if each and each < default_timeout(operation)), default=None)


def _fates(job: Job, world: World, ranks: tuple[int, ...]) -> tuple[bool, bool]:
    """Whether one of these ranks has ended, and whether one has failed that has a parent to act on it."""

    def look() -> tuple[bool, bool]:
        peers = [peer for rank in ranks if (peer := process_of(job, world, rank))]
        parents = (next(job.ancestors(peer), None) for peer in peers if peer.ending.crash or peer.status)
        return any(peer.is_over for peer in peers), any(parent and parent.world is not world for parent in parents)

    return world.remember(("fates", id(ranks)), lambda: (look(), ranks))[0]
