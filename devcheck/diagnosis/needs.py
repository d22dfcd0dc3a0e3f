"""Which ranks an operation needs before it can complete."""

from typing import NamedTuple

from .job import ANY_SOURCE, Job, loosely_matched
from .lines import Line
from .membership import has_made_another
from .records import Signature
from .seats import holder
from .world import Operation

# No rank can finish these before every member has begun.
_SYNCHRONISING = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "monitored_barrier"}


class Need(NamedTuple):
    """The ranks whose arrival an operation is waiting for."""

    all_of: tuple[int, ...] = ()
    one_of: tuple[int, ...] = ()

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.all_of or self.one_of


def role(operation: Operation) -> tuple:
    """Ranks with the same part in one row need the same, however many they are."""
    line, rank, position = operation
    call = operation.call
    if call is None or line.kind == "channel":
        return line, position, rank
    return line, position, call.signature.operation, call.signature.root, call.signature.root == rank


def need(operation: Operation) -> Need:
    return operation.line.group.world.remember(("need", role(operation)), lambda: _need(operation))


def _need(operation: Operation) -> Need:
    line, _, position = operation
    if operation.call is None or line.is_broken_before(position):
        return Need()
    if loosely_matched(line):
        return _loose_need(operation)
    certain = tuple(rank for rank in indispensable(operation) if line.count(rank) <= position)
    # Whom a root sends to, or a rank passes data on to, is the backend's affair.
    return Need(all_of=certain) if certain else Need(one_of=line.absent(position))


def indispensable(operation: Operation) -> tuple[int, ...]:
    """The members without which it cannot complete, whatever the backend buffers."""
    line, rank, _ = operation
    signature = operation.call.signature if operation.call else Signature("")
    if line.on_stream and (signature.operation == "send" or 0 in signature.takes or signature.shape[:1] == (0,)):
        return ()
    if line.kind != "collective" or signature.operation in _SYNCHRONISING:
        return line.members
    if signature.operation in ("reduce", "gather"):
        return line.members if signature.root == rank else ()
    return () if signature.root in (None, rank) else (signature.root or 0,)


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
    if line.is_meeting and has_made_another(group, rank):
        return True
    crashed = process.crash is not None and process.now is not None and not process.now.waits
    return process.is_over or (crashed and not (process.now and process.now.helpers))
