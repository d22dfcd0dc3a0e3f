"""Who waits for whom, and which of those waits can never end."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .job import ANY_SOURCE, Job, loosely_matched
from .lines import Line
from .membership import is_disputed
from .seats import holder
from .source import Sources
from .world import Operation, Process, World

SHORT_TIMEOUT_S = 600  # NCCL's default: anything below it is the user's choice
CLOSING_S = 5  # for gloo to notice that a peer has exited

# No rank can finish these before every member has begun.
_SYNCHRONISING = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "monitored_barrier"}
_SYNCHRONISING |= {"init_process_group", "new_group"}


class Need(NamedTuple):
    """The ranks whose arrival an operation is waiting for."""

    all_of: tuple[int, ...] = ()
    one_of: tuple[int, ...] = ()

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({*self.all_of, *self.one_of}))


class Block(NamedTuple):
    operation: Operation
    on: tuple[int, ...]  # the ranks that will never come; none when the operation clashes


@dataclass
class Standstill:
    blocks: dict[Process, list[Block]] = field(default_factory=dict)  # a block for each waiting thread
    joins: set[Process] = field(default_factory=set)  # these wait for a stuck child to exit
    undoable: str = ""  # how the program may still get out

    @property
    def processes(self) -> set[Process]:
        return {*self.blocks, *self.joins}


def need(operation: Operation) -> Need:
    line, rank, position = operation
    call = operation.call
    if call is None or (line.broken_at is not None and position > line.broken_at):
        return Need()
    if loosely_matched(line):
        return _loose_need(operation)
    absent, signature = tuple(line.absent(position)), call.signature
    if line.kind == "channel" or signature.operation in _SYNCHRONISING:
        return Need(all_of=absent)
    receives_all = signature.operation in ("reduce", "gather") and signature.root == rank
    if receives_all or (signature.root in absent and signature.operation in ("broadcast", "scatter")):
        return Need(all_of=absent if receives_all else (signature.root or 0,))
    # Whom a root sends to, or a rank passes data on to, is the backend's affair.
    return Need(one_of=absent)


def _loose_need(operation: Operation) -> Need:
    line, rank, _ = operation
    sender, receiver = line.members
    channels = [
        each
        for each in line.group.world.lines.values()
        if each.kind == "channel" and (each.group, each.members[1], each.tag) == (line.group, receiver, line.tag)
    ]
    if sender == receiver:
        return Need()
    surplus = sum(each.count(each.members[0]) - each.count(receiver) for each in channels)
    if rank == sender:
        return Need(all_of=(receiver,)) if surplus > 0 and not _has_open_receive(line, channels) else Need()
    if sender != ANY_SOURCE:
        return Need(all_of=(sender,)) if surplus < 0 and line.count(sender) <= operation.position else Need()
    return Need(one_of=tuple(member for member in line.group.members if member != rank)) if surplus < 0 else Need()


def _has_open_receive(line: Line, channels: list[Line]) -> bool:
    """Whether the receiver is still waiting for a message of this tag, which may be this very one."""
    process = line.group.world.ranks.get(line.members[1])
    if process is None or process.now is None:
        return False
    return any(each.line in channels for wait in process.now.waits for each in process.operations_of(wait.tickets))


def has_gone(job: Job, line: Line, rank: int) -> bool:
    """Whether this rank will never again issue anything on this line."""
    group = line.group
    process = holder(job, group.world, rank)
    if process is None:
        return False
    if rank in group.left or rank in group.world.whole.left:
        return True
    if line.kind == "creation" and any(
        other.name == group.name
        and other is not group
        and rank in group.world.line(other, "creation", other.members).calls
        for other in list(group.world.groups.values())
    ):
        return True
    crashed = process.crash is not None and process.now is not None and not process.now.waits
    return process.is_over or (crashed and not (process.now and process.now.helpers))


class _Prover:
    """Assumes that every waiting process is stuck, then frees each whose wait the others could end."""

    def __init__(self, job: Job) -> None:
        self.job = job
        watched = [each for each in job.processes if each.now and not each.blind]
        self.states = {each: each.now for each in watched if each.now and not (each.world and each.world.blind)}
        self.threads = {
            process: [process.operations_of(wait.tickets) for wait in state.waits]
            for process, state in self.states.items()
            if any(wait.main for wait in state.waits) or (state.joining and not state.waits)
        }
        self.streams = {
            process: queue for process, state in self.states.items() if (queue := process.operations_of(state.queued))
        }
        self._answers: dict[tuple, tuple[int, ...] | None] = {}

    def solve(self) -> Standstill:
        while True:
            self._answers.clear()
            threads = {process: self._thread_blocks(process) for process in self.threads}
            streams = {process: self._first_block(process, queue[:1]) for process, queue in self.streams.items()}
            free_threads = [process for process, blocks in threads.items() if blocks is None]
            free_streams = [process for process, block in streams.items() if block is None]
            if not free_threads and not free_streams:
                break
            for process in free_threads:
                del self.threads[process]
            for process in free_streams:
                del self.streams[process][0]  # this one can complete, so the stream waits for the next
                if not self.streams[process]:
                    del self.streams[process]
        blocks = {process: found for process, found in threads.items() if found}
        blocks.update({process: [block] for process, block in streams.items() if block})
        return Standstill(blocks, set(threads) - set(blocks))

    def _thread_blocks(self, process: Process) -> list[Block] | None:
        if not self.threads[process]:
            child = self.job.find(process.node, self.states[process].joining)
            return [] if child in self.threads or child in self.streams else None
        blocks = [self._first_block(process, operations) for operations in self.threads[process]]
        return [block for block in blocks if block] if all(blocks) else None

    def _first_block(self, process: Process, operations: list[Operation]) -> Block | None:
        busy = self.states[process].busy
        for operation in operations:
            call = operation.call
            # Ranks with the same part in one row get the same answer, however many they are.
            role = call and (call.signature.operation, call.signature.root, call.signature.root == operation.rank)
            key = (operation.line, operation.position, role, busy)
            if key not in self._answers:
                self._answers[key] = self._never_coming(operation, busy and not operation.line.on_stream)
            never = self._answers[key]
            if never is not None:
                return Block(operation, never)
        return None

    def _never_coming(self, operation: Operation, transferring: bool) -> tuple[int, ...] | None:
        line, _, position = operation
        needed = need(operation)
        never = tuple(rank for rank in needed.all_of if self._cannot_come(line, rank))
        if never:
            return never
        if line.on_stream and (late := tuple(rank for rank in line.members if self._queued_behind(operation, rank))):
            return late
        if transferring:
            return None
        if needed.one_of and all(self._cannot_come(line, rank) for rank in needed.one_of):
            return needed.one_of
        conflict = None if loosely_matched(line) else line.conflict_at(position)
        disputed = line.kind == "creation" and is_disputed(line.group)
        return () if disputed or (conflict and conflict.fatal) else None

    def _cannot_come(self, line: Line, rank: int) -> bool:
        process = holder(self.job, line.group.world, rank)
        return process in self.threads or (line.on_stream and process in self.streams) or has_gone(self.job, line, rank)

    def _queued_behind(self, operation: Operation, rank: int) -> bool:
        """On real NCCL an operation that is issued has not begun while its stream waits for an earlier one."""
        process = operation.line.group.world.ranks.get(rank)
        return process in self.streams and operation._replace(rank=rank) in self.streams[process][1:]


def standstills(job: Job, sources: Sources) -> dict[World, Standstill]:
    whole = _Prover(job).solve()
    found: dict[World, Standstill] = {}
    for process, blocks in whole.blocks.items():
        found.setdefault(blocks[0].operation.line.group.world, Standstill()).blocks[process] = blocks
    for world, standstill in found.items():
        standstill.joins = {each for each in whole.joins if each in world.ranks.values()}
        ways_out = (_way_out(job, process, blocks, sources) for process, blocks in standstill.blocks.items())
        standstill.undoable = next(filter(None, ways_out), "")
    return found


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
        if call is None or not sources.catches(wait.frames if wait else call.spot.frames):
            continue
        timeouts = (wait and wait.timeout, call.signature.timeout, line.group.timeouts.get(operation.rank))
        timeout = min((each for each in timeouts if each), default=SHORT_TIMEOUT_S)
        if timeout < SHORT_TIMEOUT_S:
            return f"{who} can catch its timeout of {timeout:g} s"
        peers = [holder(job, line.group.world, rank) for rank in never]
        closing = line.kind != "creation" and not line.on_stream and any(peer and peer.is_over for peer in peers)
        if closing and state.still_s < CLOSING_S:
            return f"{who} can catch the error of the closed connection"
    return ""
