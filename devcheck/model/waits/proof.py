"""Which waits can never end.

Each host, each of NCCL's launches and each collective has a condition: "this never gets on".
All are assumed to hold, and then each is refuted that something free could end. What remains holds for ever.
The work is linear in the number of waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...protocol.state import Launch, State
from ..job import Job
from ..ranks import process_of
from ..world import Operation, OpSequence, Process
from .disputes import is_disputed
from .needs import has_gone, indispensable, need, role


class StuckWait(NamedTuple):
    operation: Operation
    on: tuple[int, ...]  # the ranks that will never come; none when the operation clashes


class _Condition:
    __slots__ = ("dependents", "supports")

    def __init__(self) -> None:
        self.supports = 1  # how many more of its parts must be refuted to refute it
        self.dependents: list[_Condition] = []

    @property
    def holds(self) -> bool:
        return self.supports > 0


@dataclass
class _Obstacle:
    """Why one part in one collective may never complete."""

    condition: _Condition
    never_comes: dict[int, _Condition]

    @cached_property
    def on(self) -> tuple[int, ...]:
        return tuple(rank for rank, condition in self.never_comes.items() if condition.holds)


class _Cause(NamedTuple):
    condition: _Condition
    operation: Operation
    obstacle: _Obstacle


class _Kernel:
    """One launch."""

    def __init__(self, launch: Launch, operations: list[Operation]) -> None:
        self.launch, self.operations = launch, operations
        self.never_starts, self.never_ends = _Condition(), _Condition()
        self.after: list[_Kernel] = []
        self.causes: list[_Cause] = []


class Proof:
    def __init__(self, job: Job, suspecting: bool) -> None:
        """When `suspecting`, a host that stands still is taken to wait for all that is on its GPU."""
        self._job, self._suspecting = job, suspecting
        self._refuted: list[_Condition] = []
        self._always, self._never = self._all([]), self._any([])
        self._obstacles: dict[tuple, _Obstacle] = {}
        self._states = {
            each: state
            for each in job.processes
            if (state := each.now) and not each.blind and not (each.world and each.world.blind)
            if state.waits or state.joining or state.host
        }
        self._hosts = {process: _Condition() for process in self._states}
        self._kernels = {process: self._list_kernels(process, state) for process, state in self._states.items()}
        self._threads: dict[Process, list[list[_Cause | _Kernel]]] = {}
        for process, state in self._states.items():
            for kernel in self._kernels[process]:
                self._define_kernel(kernel)
            self._define_host(process, state)
        while self._refuted:
            for dependent in self._refuted.pop().dependents:
                dependent.supports -= 1
                self._refuted += [dependent] * (dependent.supports == 0)

    def stuck_waits(self) -> dict[Process, list[StuckWait]]:
        """For each stuck process, one for each thread that waits. It has none if it waits for a stuck child."""
        return {
            process: [_stuck_wait(waits) for waits in self._threads[process]]
            for process, condition in self._hosts.items()
            if condition.holds
        }

    def _all(self, parts: Iterable[_Condition], whole: _Condition | None = None) -> _Condition:
        whole = whole or _Condition()
        for part in parts:
            part.dependents.append(whole)
        return whole

    def _any(self, parts: list[_Condition], whole: _Condition | None = None) -> _Condition:
        whole = self._all(parts, whole)
        whole.supports = len(parts)
        self._refuted += [whole] * (not parts)
        return whole

    def _list_kernels(self, process: Process, state: State) -> list[_Kernel]:
        kernels = [_Kernel(each, process.operations_in(each)) for each in state.launches]
        for kernel in kernels:
            kernel.after = [kernels[at] for at in kernel.launch.after]
        return kernels

    def _define_host(self, process: Process, state: State) -> None:
        threads = [
            list(self._waits_for(process, process.operations_of(wait.op_ids), wait.connecting)) for wait in state.waits
        ]
        main = next((at for at, wait in enumerate(state.waits) if wait.main), None)
        if main is None:
            threads.append(list(self._waits_for_gpu(process, state)))
        elif state.waits[main].connecting:  # a first barrier goes on to wait for its stream, within the same call
            threads[main] += self._waits_for_gpu(process, state)
        if state.joining and not state.waits:
            self._threads[process] = []
            child = self._job.find(process.node, state.joining)
            self._all([self._hosts.get(child, self._never) if child else self._never], self._hosts[process])
            return
        self._threads[process] = threads
        self._all((self._any([_condition(each) for each in waits]) for waits in threads), self._hosts[process])

    def _waits_for(self, process: Process, operations: list[Operation], connecting: bool) -> Iterator[_Cause | _Kernel]:
        for operation in operations:
            if connecting or not operation.sequence.on_stream:
                obstacle = self._host_obstacle(operation, connecting, self._states[process].busy)
                yield _Cause(obstacle.condition, operation, obstacle)
            elif kernel := self._kernel_at(process, operation.sequence, operation.position):
                yield kernel

    def _waits_for_gpu(self, process: Process, state: State) -> Iterator[_Cause | _Kernel]:
        if host := state.host:
            kernels, unknown = self._kernels[process], self._suspecting and not host.blocked_on
            if host.blocked_on == "peers" or unknown:
                yield from self._waits_for(process, process.operations_of(host.launching), connecting=True)
            if host.blocked_on == "device" or unknown:
                yield from kernels
            if host.blocked_on == "stream":
                yield from (kernels[at] for at in host.behind)
            if host.blocked_on == "event":
                yield from (kernels[at] for at in host.behind_event)

    def _host_obstacle(self, operation: Operation, connecting: bool, busy: bool) -> _Obstacle:
        """A thread waits until the peers have issued theirs."""
        key, (sequence, _, position) = ("host", role(operation), connecting, busy), operation
        if key not in self._obstacles:
            all_of, one_of = (sequence.absent(position), ()) if connecting else need(operation)
            transferring = busy and not connecting  # so the data that it waits for may be on its way
            never = {rank: self._never_issues(sequence, rank) for rank in all_of or one_of * (not transferring)}
            parts = list(never.values()) if all_of else [self._all(never.values())] * bool(never)
            self._obstacles[key] = _Obstacle(
                self._any(parts + [self._always] * (not transferring and _clashes(operation))), never
            )
        return self._obstacles[key]

    def _define_kernel(self, kernel: _Kernel) -> None:
        self._any([each.never_ends for each in kernel.after], kernel.never_starts)
        obstacles = [(operation, self._missing_peers(operation)) for operation in kernel.operations]
        kernel.causes = [_Cause(obstacle.condition, operation, obstacle) for operation, obstacle in obstacles]
        if kernel.launch.observed:
            obstacles = [(operation, self._dead_peers(operation)) for operation in kernel.operations]
            kernel.causes += [_Cause(obstacle.condition, operation, obstacle) for operation, obstacle in obstacles]
        if kernel.launch.running:
            # NCCL may buffer what it sends. A kernel that runs and does not end waits for some peer that has not begun.
            awaiting = [
                (each, obstacle) for each in kernel.operations if (obstacle := self._unstarted_peers(each)).never_comes
            ]
            if awaiting:
                kernel.causes.append(_Cause(self._all(obstacle.condition for _, obstacle in awaiting), *awaiting[0]))
        self._any([kernel.never_starts, *(cause.condition for cause in kernel.causes)], kernel.never_ends)

    def _missing_peers(self, operation: Operation) -> _Obstacle:
        key, (sequence, _, position) = ("needed", role(operation)), operation
        if key not in self._obstacles:
            never = {rank: self._never_runs(sequence, position, rank) for rank in indispensable(operation)}
            self._obstacles[key] = _Obstacle(self._any([*never.values(), *[self._always] * _clashes(operation)]), never)
        return self._obstacles[key]

    def _dead_peers(self, operation: Operation) -> _Obstacle:
        """A rank that has failed may have issued its part, and died before its GPU came to it."""
        key = ("orphaned", role(operation))
        if key not in self._obstacles:
            peers = {rank: process_of(self._job, operation.world, rank) for rank in indispensable(operation)}
            never = {rank: self._always for rank, peer in peers.items() if peer and peer.ending.end and peer.status}
            self._obstacles[key] = _Obstacle(self._any(list(never.values())), never)
        return self._obstacles[key]

    def _unstarted_peers(self, operation: Operation) -> _Obstacle:
        sequence, own, position = operation
        key = ("unstarted", sequence, position, own if sequence.kind == "channel" else None)
        if key not in self._obstacles:
            others = [
                rank for rank in sequence.members if rank != key[3] and not self._has_begun(sequence, position, rank)
            ]
            never = {rank: self._never_runs(sequence, position, rank) for rank in others}
            self._obstacles[key] = _Obstacle(self._all(never.values()), never)
        return self._obstacles[key]

    def _has_begun(self, sequence: OpSequence, position: int, rank: int) -> bool:
        """A message that both ends are running may simply be long, so there it must be complete."""
        process = sequence.group.world.ranks.get(rank)
        if process is None or sequence.count(rank) <= position or process not in self._states:
            return sequence.count(rank) > position and process is not None and process.is_over
        kernel = self._kernel_at(process, sequence, position)
        if kernel is None:
            return self._states[process].host is not None
        return (
            sequence.kind == "collective"
            and kernel.launch.running
            and Operation(sequence, rank, position) in kernel.operations
        )

    def _never_issues(self, sequence: OpSequence, rank: int) -> _Condition:
        process = process_of(self._job, sequence.group.world, rank)
        return self._always if has_gone(self._job, sequence, rank) else self._hosts.get(process, self._never)  # type: ignore[arg-type]

    def _never_runs(self, sequence: OpSequence, position: int, rank: int) -> _Condition:
        """It is never issued, or it is queued behind a kernel that never ends."""
        if sequence.count(rank) <= position:
            return self._never_issues(sequence, rank)
        process = sequence.group.world.ranks[rank]
        kernel = self._kernel_at(process, sequence, position)
        if kernel is None:
            return self._never
        is_its_own = Operation(sequence, rank, position) in kernel.operations
        return self._all([self._hosts[process], kernel.never_starts if is_its_own else kernel.never_ends])

    def _kernel_at(self, process: Process, sequence: OpSequence, position: int) -> _Kernel | None:
        """The kernel of this operation, or the last listed one before it in its sequence."""
        for kernel in reversed(self._kernels.get(process, ())):
            if any(each.sequence is sequence and each.position <= position for each in kernel.operations):
                return kernel
        return None


def _clashes(operation: Operation) -> bool:
    sequence, _, position = operation
    if sequence.kind == "creation":
        return sequence.is_meeting and is_disputed(sequence.group)
    conflict = None if sequence.is_loosely_matched else sequence.conflict_at(position)
    return bool(conflict and conflict.fatal)


def _condition(wait: _Cause | _Kernel) -> _Condition:
    return wait.condition if isinstance(wait, _Cause) else wait.never_ends


def _stuck_wait(waits: list[_Cause | _Kernel]) -> StuckWait:
    """Of the kernels that a thread waits for, the one to look at is the first: the others are only queued behind it."""
    found = next(each for each in waits if _condition(each).holds)
    while isinstance(found, _Kernel):
        earlier = next((each for each in found.after if each.never_ends.holds), None)
        found = earlier or next(cause for cause in found.causes if cause.condition.holds)
    return StuckWait(found.operation, found.obstacle.on)
