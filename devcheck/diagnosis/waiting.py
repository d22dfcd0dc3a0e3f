"""Who waits for whom, and which of those waits can never end."""

from dataclasses import dataclass, field

from .delays import DEFAULT_TIMEOUTS_S, default_timeout
from .job import Job
from .proof import Block, Proof
from .records import Wait
from .seats import holder
from .world import Operation, Process, World


@dataclass
class Standstill:
    blocks: dict[Process, list[Block]] = field(default_factory=dict)  # a block for each waiting thread
    joins: set[Process] = field(default_factory=set)  # these wait for a stuck child to exit
    undoable: str = ""  # how the program may still get out
    may_end_soon: str = ""  # how it may within a few seconds, and not after

    @property
    def processes(self) -> set[Process]:
        return {*self.blocks, *self.joins}


def standstills(job: Job) -> tuple[dict[World, Standstill], set[Process]]:
    """Also the suspects: ranks that are stuck if their hosts, which stand still, are waiting for their GPUs."""
    stuck = Proof(job, suspecting=True).blocks()
    suspects = {each for each in stuck if each.now and each.now.is_suspect}
    if suspects:
        stuck = Proof(job, suspecting=False).blocks()
    found: dict[World, Standstill] = {}
    for process, blocks in stuck.items():
        if blocks:
            found.setdefault(blocks[0].operation.line.group.world, Standstill()).blocks[process] = blocks
    for world, standstill in found.items():
        standstill.joins = {each for each, blocks in stuck.items() if not blocks and each.world is world}
        ways_out = (_way_out(job, each, stuck[each]) for each in [*standstill.blocks, *standstill.joins])
        standstill.undoable = next(filter(None, ways_out), "")
        endings = (_early_ending(job, process, blocks) for process, blocks in standstill.blocks.items())
        standstill.may_end_soon = next(filter(None, endings), "")
    return found, suspects


def _way_out(job: Job, process: Process, blocks: list[Block]) -> str:
    """Whether the program would catch an error cannot be seen beforehand, so any error that will be raised counts."""
    state, who = process.now, f"rank {process.rank}"
    assert state is not None
    if process.may_restart:
        return "its launcher may restart it"
    if state.helpers:
        return f"{who} has {state.helpers[0]}"
    if state.alarm:
        return f"{who} has set an alarm"
    deadlines = (each.deadline_s for each in [process, *job.ancestors(process)])
    if deadline := next((each for each in deadlines if each and each < DEFAULT_TIMEOUTS_S[True]), None):
        return f"a parent of {who} waits for it with a timeout of {deadline:g} s"
    for (operation, _), wait in zip(blocks, [*state.waits, None], strict=False):
        if timeout := _raising_timeout(operation, wait):
            return f"{who} has a timeout of {timeout:g} s, which it may catch"
    return ""


def _early_ending(job: Job, process: Process, blocks: list[Block]) -> str:
    for (operation, never), wait in zip(blocks, [*(process.now.waits if process.now else ()), None], strict=False):
        has_ended, has_failed = _fates(job, operation.line.group.world, never)
        if has_failed:
            return "a rank has failed, and its parent may start the job again"
        if has_ended and operation.line.kind != "creation" and _raises(operation, wait):
            return f"rank {process.rank} may catch the error of the closed connection"
    return ""


def _raises(operation: Operation, wait: Wait | None) -> bool:
    """NCCL raises only while it connects, or when it is told to."""
    return bool(wait and wait.connecting) or not (operation.call and operation.call.signature.aborts)


def _raising_timeout(operation: Operation, wait: Wait | None) -> float | None:
    """One that the user has made shorter than the backend's."""
    call, group = operation.call, operation.line.group
    of_group = group.timeouts.get(operation.rank) if _raises(operation, wait) else None
    timeouts = (wait.timeout if wait else None, call.signature.timeout if call else None, of_group)
    return min((each for each in timeouts if each and each < default_timeout(operation)), default=None)


def _fates(job: Job, world: World, ranks: tuple[int, ...]) -> tuple[bool, bool]:
    """Whether one of these ranks has ended, and whether one has failed that has a parent to act on it."""

    def look() -> tuple[bool, bool]:
        peers = [peer for rank in ranks if (peer := holder(job, world, rank))]
        parents = (next(job.ancestors(peer), None) for peer in peers if peer.crash or peer.status)
        return any(peer.is_over for peer in peers), any(parent and parent.world is not world for parent in parents)

    return world.remember(("fates", id(ranks)), lambda: (look(), ranks))[0]
