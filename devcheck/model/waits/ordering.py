"""Whether one thing happened before another, by the collectives and messages between them. No clock is compared."""

import math

from ..job import Moment
from ..world import Operation, OpSequence, Process
from .needs import indispensable


def happened_before(earlier: Moment, later: Moment) -> bool | None:
    """None if the operations that would tell are no longer kept.

    An operation counts as complete once it is issued. So an asynchronous one that is not waited for orders more than
    it should, and False means that nothing orders the two.
    """
    if earlier.process is later.process:
        return earlier.serial < later.serial
    # For each process, the count of operations from which on it is known to be after `earlier`.
    after, todo = {earlier.process: earlier.operations}, [earlier.process]
    covered: dict[OpSequence, int] = {}  # from this position on, every member is known to be after it
    while todo:
        process = todo.pop()
        if after[process] < process.operations - len(process.trace.history):
            return None
        for operation, number in _numbered(process).items():
            sequence, rank, position = operation
            if number < after[process] or position >= covered.get(sequence, math.inf):
                continue
            others = [Operation(sequence, other, position) for other in sequence.members if other != rank]
            dependents = [each for each in others if each.call and rank in indispensable(each)]
            if len(dependents) == len(others) and sequence.kind != "channel":
                covered[sequence] = position
            for dependent in dependents:
                peer = dependent.world.ranks[dependent.rank]
                follows = _numbered(peer).get(dependent, -1) + 1
                if follows < after.get(peer, math.inf):
                    after[peer] = follows
                    todo.append(peer)
        if after.get(later.process, math.inf) <= later.operations:
            return True
    return False


def _numbered(process: Process) -> dict[Operation, int]:
    """Its latest operations in the order of their issue, each with the number that it had issued before."""

    def number() -> dict[Operation, int]:
        ranks = dict(process.trace.sequences.values())
        counts = {sequence: sequence.count(rank) for sequence, rank in ranks.items()}
        found = []
        for back, sequence in enumerate(reversed(process.trace.history), 1):
            if sequence:
                counts[sequence] -= 1
                found.append((Operation(sequence, ranks[sequence], counts[sequence]), process.operations - back))
        return dict(reversed(found))

    return process.world.remember(("numbered", process), number) if process.world else {}
