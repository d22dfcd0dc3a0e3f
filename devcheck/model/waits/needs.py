"""Which ranks an operation needs before it can complete."""

from typing import NamedTuple

from ...protocol.values import Signature
from ..job import Job
from ..ranks import process_of
from ..world import ANY_SOURCE, Operation, OpSequence
from .disputes import has_made_another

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
    """Ranks with the same part in one collective need the same, however many they are."""
    sequence, rank, position = operation
    call = operation.call
    if call is None or sequence.kind == "channel":
        return sequence, position, rank
    return sequence, position, call.signature.operation, call.signature.root, call.signature.root == rank


def need(operation: Operation) -> Need:
    return operation.world.remember(("need", role(operation)), lambda: _need(operation))


def _need(operation: Operation) -> Need:
    sequence, _, position = operation
    if operation.call is None or sequence.is_broken_before(position):
        return Need()
    if sequence.is_loosely_matched:
        return _loose_need(operation)
    certain = tuple(rank for rank in indispensable(operation) if sequence.count(rank) <= position)
    # Whom a root sends to, or a rank passes data on to, is the backend's affair.
    return Need(all_of=certain) if certain else Need(one_of=sequence.absent(position))


def indispensable(operation: Operation) -> tuple[int, ...]:
    """The members without which it cannot complete, whatever the backend buffers."""
    sequence, rank, _ = operation
    signature = operation.call.signature if operation.call else Signature("")
    if sequence.on_stream and (signature.operation == "send" or 0 in signature.takes or signature.shape[:1] == (0,)):
        return ()
    if sequence.kind != "collective" or signature.operation in _SYNCHRONISING:
        return sequence.members
    if signature.operation in ("reduce", "gather"):
        return sequence.members if signature.root == rank else ()
    return () if signature.root in (None, rank) else (signature.root or 0,)


def _loose_need(operation: Operation) -> Need:
    sequence, rank, _ = operation
    sender, receiver = sequence.members
    channels = [
        each
        for each in sequence.group.world.sequences.values()
        if each.kind == "channel"
        and (each.group, each.members[1], each.tag) == (sequence.group, receiver, sequence.tag)
    ]
    if sender == receiver:
        return Need()
    surplus = sum(each.count(each.members[0]) - each.count(receiver) for each in channels)
    if rank == sender:
        return Need(all_of=(receiver,)) if surplus > 0 and not _has_open_receive(sequence, channels) else Need()
    if sender != ANY_SOURCE:
        return Need(all_of=(sender,)) if surplus < 0 and sequence.count(sender) <= operation.position else Need()
    return Need(one_of=tuple(member for member in sequence.group.members if member != rank)) if surplus < 0 else Need()


def _has_open_receive(sequence: OpSequence, channels: list[OpSequence]) -> bool:
    """Whether the receiver is still waiting for a message of this tag, which may be this very one."""
    process = sequence.group.world.ranks.get(sequence.members[1])
    if process is None or process.now is None:
        return False
    return any(each.sequence in channels for wait in process.now.waits for each in process.operations_of(wait.op_ids))


def has_gone(job: Job, sequence: OpSequence, rank: int) -> bool:
    """Whether this rank will never again issue anything in this sequence."""
    group = sequence.group
    process = process_of(job, group.world, rank)
    if process is None:
        return False
    if rank in group.left or rank in group.world.whole.left:
        return True
    if sequence.is_meeting and has_made_another(group, rank):
        return True
    crashed = process.ending.crash is not None and process.now is not None and not process.now.waits
    return process.is_over or (crashed and not (process.now and process.now.helpers))
