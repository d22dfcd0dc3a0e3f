"""Who waits for whom, and which of those waits can never end."""

from dataclasses import dataclass, field

from .job import Job
from .proof import Block, Proof
from .seats import holder
from .source import Sources
from .world import Process, World

SHORT_TIMEOUT_S = 600  # NCCL's default: anything below it is the user's choice
CLOSING_S = 5  # for gloo to notice that a peer has exited


@dataclass
class Standstill:
    blocks: dict[Process, list[Block]] = field(default_factory=dict)  # a block for each waiting thread
    joins: set[Process] = field(default_factory=set)  # these wait for a stuck child to exit
    undoable: str = ""  # how the program may still get out

    @property
    def processes(self) -> set[Process]:
        return {*self.blocks, *self.joins}


def standstills(job: Job, sources: Sources) -> tuple[dict[World, Standstill], set[Process]]:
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
        ways_out = (_way_out(job, process, blocks, sources) for process, blocks in standstill.blocks.items())
        standstill.undoable = next(filter(None, ways_out), "")
    return found, suspects


def _any_is_over(job: Job, world: World, ranks: tuple[int, ...]) -> bool:
    peers = (holder(job, world, rank) for rank in ranks)
    return world.remember(("over", id(ranks)), lambda: (any(peer and peer.is_over for peer in peers), ranks))[0]


def _way_out(job: Job, process: Process, blocks: list[Block], sources: Sources) -> str:
    state = process.now
    assert state is not None
    who = f"rank {process.rank}"
    if process.may_restart:
        return "its launcher may restart it"
    if state.helpers:
        return f"{who} has another thread, {state.helpers[0]}"
    if state.alarm:
        return f"{who} has set an alarm"
    for (operation, never), wait in zip(blocks, [*state.waits, None], strict=False):
        call, line = operation.call, operation.line
        if call is None or not sources.catches(wait.frames if wait else state.frames):
            continue
        timeouts = (wait and wait.timeout, call.signature.timeout, line.group.timeouts.get(operation.rank))
        timeout = min((each for each in timeouts if each), default=SHORT_TIMEOUT_S)
        if timeout < SHORT_TIMEOUT_S:
            return f"{who} can catch its timeout of {timeout:g} s"
        closes = line.kind != "creation" and not line.on_stream and state.still_s < CLOSING_S
        if closes and _any_is_over(job, line.group.world, never):
            return f"{who} can catch the error of the closed connection"
    return ""
