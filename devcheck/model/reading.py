"""Builds a job up from its processes' records and states, whichever source they come from."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import starmap

from ..protocol.collectives import (
    MEETING,
    CallRecord,
    CompletedRecord,
    CreationRecord,
    FailedRecord,
    GroupRecord,
    JoinedRecord,
    LeaveRecord,
    RefusedRecord,
    SequenceRecord,
    WorldRecord,
)
from ..protocol.devices import GpuRecord
from ..protocol.encoding import Record
from ..protocol.processes import (
    ChildRecord,
    CrashRecord,
    DeadlineRecord,
    EndedRecord,
    ExitRecord,
    FaultRecord,
    KilledRecord,
    LastStepRecord,
    LauncherRecord,
    NextRecord,
    NoticeRecord,
    ProcessRecord,
    RelayedRecord,
    ResumeRecord,
    RunnerRecord,
    SourceRecord,
    VersionsRecord,
)
from ..protocol.state import State
from ..protocol.training import PassEndRecord, PassRecord, ReplicaRecord, Sample, UnreadyRecord
from ..protocol.values import CallSite, Signature
from .failures.transport import blames_peer
from .job import Job
from .matching import Call
from .processes import Ending
from .samples import TrainedModel
from .world import ANY_SOURCE, KEPT_HISTORY, Group, Operation, OpSequence, Process, Scope, World

MOST_REMEMBERED = 50_000  # of distinct calls, and of what is known of processes that are not read yet
MOST_PASSES = 8


class Reader:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._early: dict[tuple[str, int | None], Ending] = {}  # of processes whose records are not read yet
        self._interned: dict[Call, Call] = {}

    def add(self, header: ProcessRecord, node: str = "") -> Process:
        process = Process(header, node, ending=self._early.pop((node, header.pid), Ending()))
        self.job.add(process)
        return process

    def read(self, process: Process, records: Iterable[Record | list[int]]) -> None:
        """A list holds the numbers of calls that are issued."""
        for record in records:
            if isinstance(record, list):
                _issue(process, record)
            else:
                self._apply(process, record)
        self.job.memo.clear()
        if process.world:
            self.job.grown.add(process.world)

    def resume(self, process: Process, operations: int, restated: Iterable[Record]) -> None:
        """Go on after records that were deleted before they were read."""
        joined_at = process.trace.joined_at
        self.read(
            process, [each for each in restated if not (isinstance(each, WorldRecord) and each.time == joined_at)]
        )
        process.operations, process.trace.has_unread = operations, True
        process.trace.history.clear()

    def observe(self, process: Process, state: State) -> None:
        if process.state is None or process.state.operations != state.operations:
            process.quiet_since = state.time - state.still_s
        process.state = state
        self.job.memo.clear()
        self.job.scripts.mention(state.frames)

    def ended(self, ending: Ending, record: EndedRecord) -> None:
        """Both a parent and devcheck may see a process end, and only the parent learns its status."""
        if known := ending.end:
            status = record.status if known.status is None else known.status
            record = replace(
                known, time=min(known.time, record.time), status=status, frames=known.frames or record.frames
            )
        ending.end = record
        self.job.memo.clear()
        self.job.scripts.mention(record.frames)

    def ending_of(self, node: str, pid: int | None) -> Ending:
        if process := self.job.find(node, pid):
            return process.ending
        if len(self._early) > MOST_REMEMBERED:
            del self._early[next(iter(self._early))]
        return self._early.setdefault((node, pid), Ending())

    def _apply(self, process: Process, record: Record) -> None:
        job = self.job
        match record:
            case CallRecord():
                self._define(process, record)
            case VersionsRecord():
                process.role.runs_torch = True
                job.versions.update(python=process.header.python, **record.packages)
            case SourceRecord():
                job.scripts.texts[record.file], job.scripts.names[record.file] = record.text, record.name
            case LastStepRecord():
                process.ending.has_last_step = True
            case KilledRecord():
                self.ending_of(process.node, record.pid).is_killed_by_job = True
            case LauncherRecord():
                process.role.is_launcher = True
            case RunnerRecord():
                process.role.is_runner = True
            case ChildRecord():
                process.role.is_child, process.role.spawn_index = True, record.index
                process.header.parent = record.parent or process.header.parent
            case WorldRecord():
                self._join(process, record)
            case CrashRecord():
                process.ending.crash = process.ending.crash or record
                self._mention(CallSite(unwinding=record.failure))
            case ExitRecord():
                process.ending.exit = record
                self._mention(CallSite(record.frames, unwinding=record.unwinding))
            case EndedRecord():
                self.ended(self.ending_of(process.node, record.pid), record)
            case DeadlineRecord():
                self.ending_of(process.node, record.pid).deadline_s = record.seconds
            case RelayedRecord():
                process.ending.relayed_at = record.time
            case GpuRecord():
                process.gpus.reported.setdefault(record.event, {}).setdefault(record.uuid, record)
                job.scripts.mention(record.frames)
            case NoticeRecord():
                job.notices[record.text] = None
            case ProcessRecord() | ResumeRecord() | NextRecord():
                pass
            case _ if (
                process.world and process.rank is not None and self._apply_in(process.world, process.rank, record)
            ):
                pass
            case _:
                process.blind |= isinstance(record, FaultRecord)
                job.keep(process, record)
                job.scripts.mention(getattr(record, "frames", ()) + getattr(record, "split_at", ()))
                job.scripts.mention(getattr(record, "issued_at", ()) + getattr(record, "backward_at", ()))

    def _apply_in(self, world: World, rank: int, record: Record) -> bool:
        """For the records of a rank. False for any other."""
        process = world.ranks[rank]
        trace, trouble = process.trace, process.trouble
        match record:
            case JoinedRecord():
                world.joined = True
            case GroupRecord():
                # Ranks that differ on the size of the world still meet in one.
                group = world.whole if record.name == "world" else world.group(record.name, record.members)
                trace.groups[record.id], group.backend = group, record.backend
                group.is_split, group.has_others = group.is_split or record.is_split, record.has_others
                if record.timeout:
                    group.timeouts[rank] = record.timeout
            case CreationRecord():
                group = trace.groups[record.group]
                sequence = group.world.sequence(group, "creation", group.members, tag=record.step)
                earlier = [] if record.step == MEETING else sequence.calls.get(rank, [])
                sequence.calls[rank] = [*earlier, self._intern(Call(Signature(record.operation), record.call_site))]
                trace.sequences[record.sequence] = (sequence, rank)
                trace.history.append(sequence)
                process.operations += 1
            case SequenceRecord():
                sequence = _sequence(trace.groups[record.group], rank, record.on_stream, record)
                trace.sequences[record.id] = (sequence, rank)
                sequence.skip_to(rank, record.count)
            case RefusedRecord():
                for operation in process.operations_of([record.op_id]):
                    trouble.refused = operation.call
                    _withdraw(process, operation)
            case CompletedRecord():
                for operation in process.operations_of([record.op_id]):
                    operation.sequence.completed.add(operation.position)
            case FailedRecord():
                operations = process.operations_of(record.op_ids)
                trouble.failed, trouble.raised_at = operations if blames_peer(record.message) else [], record.time
                trouble.timed_out = "timed out" in record.message.lower() or "timeout" in record.message.lower()
                for sequence in {operation.sequence for operation in operations}:
                    sequence.break_at(max(each.position for each in operations if each.sequence is sequence))
            case LeaveRecord():
                group = trace.groups[record.group]
                group.left[rank] = record.call_site
                self._mention(record.call_site)
                for sequence, _ in trace.sequences.values() if record.aborted else ():
                    if sequence.kind != "creation" and group in (sequence.group, group.world.whole):
                        sequence.break_at(min(map(sequence.count, sequence.members)) - 1)
            case UnreadyRecord():
                trouble.unready = record
                self.job.scripts.mention(record.frames)
            case PassEndRecord():
                trace.pass_end = record
                self.job.scripts.mention(record.frames)
            case PassRecord():
                for sequence, own in trace.sequences.values():
                    sequence.passes[own] = [*sequence.passes.get(own, ())[-MOST_PASSES:], sequence.count(own)]
            case ReplicaRecord() if record.group in trace.groups:
                model = trace.groups[record.group].models.setdefault(record.model, TrainedModel())
                model.is_sharded, model.is_exempt = record.is_sharded, model.is_exempt or record.is_exempt
            case Sample() if record.group in trace.groups:
                group = trace.groups[record.group]
                observed = len(self.job.observed(group.world, group.members))
                group.models.setdefault(record.model, TrainedModel()).add(rank, record, observed)
                self.job.scripts.mention(record.frames + getattr(record, "logged_at", ()))
                self.job.scripts.mention(getattr(record, "unsynced_at", ()))
            case _:
                return False
        return True

    def _join(self, process: Process, record: WorldRecord) -> None:
        """One port serves one job after another: a rank belongs to the first that still has room for it."""
        job = self.job
        for world in job.worlds:
            has_room = record.rank not in world.ranks and (record.size == world.size or not world.joined)
            is_there = (world.place, world.scope.attempt) == (record.place, process.attempt)
            if is_there and has_room and not _given_up_before(world, process, record.time):
                break
        else:
            world = World(record.place, record.host, record.size, Scope(process.attempt, record.test), job.memo)
            job.worlds.append(world)
        if process.world:
            self.job.grown.add(process.world)
        world.ranks[record.rank], world.sizes[record.rank] = process, record.size
        world.began[process.node] = min(record.time, world.began.get(process.node, record.time))
        world.is_of_helpers |= record.is_reimported
        process.world, process.rank, process.trace.joined_at = world, record.rank, record.time
        process.trouble.failed, process.trouble.raised_at = [], None
        job.memo.clear()

    def _define(self, process: Process, record: CallRecord) -> None:
        trace, signature, rank = process.trace, record.signature, process.rank or 0
        call_site = (
            trace.calls[record.call_site][1].call_site if isinstance(record.call_site, int) else record.call_site
        )
        sequence = _sequence(trace.groups[record.group], rank, record.on_stream, signature)
        sequence.group.trades |= signature.operation == "all_to_all" or (
            signature.operation == "send" and call_site.in_forward
        )
        sequence.uneven |= bool(signature.gives or signature.takes)
        process.trouble.unwound = call_site.unwinding or process.trouble.unwound
        trace.sequences[record.sequence], trace.sequence_of_call[record.id] = (sequence, rank), sequence
        trace.calls[record.id] = (sequence.calls.setdefault(rank, []), self._intern(Call(signature, call_site)))

    def _intern(self, call: Call) -> Call:
        """Equal calls become one object, so that comparing ranks is comparing pointers."""
        if len(self._interned) >= MOST_REMEMBERED:
            self._interned.clear()
        known = self._interned.setdefault(call, call)
        if known is call:
            self._mention(call.call_site)
        return known

    def _mention(self, call_site: CallSite) -> None:
        failure, scripts = call_site.unwinding, self.job.scripts
        scripts.mention(call_site.frames + call_site.logged_at + (failure.frames if failure else ()))
        if failure and failure.misplaced and failure.misplaced.origin:
            scripts.mention((failure.misplaced.origin,))


def _issue(process: Process, numbers: Sequence[int]) -> None:
    trace = process.trace
    # With no bytecode for each of the millions of calls.
    deque(starmap(list.append, map(trace.calls.__getitem__, numbers)), maxlen=0)
    if numbers:
        trace.last_call = trace.calls[numbers[-1]][1]
        trace.history.extend(map(trace.sequence_of_call.__getitem__, numbers[-KEPT_HISTORY:]))
        process.operations += len(numbers)


def _withdraw(process: Process, operation: Operation) -> None:
    operation.sequence.remove(operation.rank, operation.position)
    history = process.trace.history
    at = next((at for at in range(len(history) - 1, -1, -1) if history[at] is operation.sequence), None)
    if at is not None:
        history[at] = None


def _sequence(group: Group, rank: int, on_stream: bool, call: Signature | SequenceRecord) -> OpSequence:
    if call.operation == "creation":
        return group.world.sequence(group, "creation", group.members, tag=call.tag)
    if call.operation not in ("send", "recv"):
        return group.world.sequence(group, "collective", group.members, on_stream)
    peer = ANY_SOURCE if call.peer is None else call.peer
    ends = (rank, peer) if call.operation == "send" else (peer, rank)
    if peer in (ANY_SOURCE, rank):
        group.open_receivers.add((ends[1], call.tag))
    return group.world.sequence(group, "channel", ends, on_stream, call.tag)


def _given_up_before(world: World, comer: Process, time: float) -> bool:
    """Whether all who waited in this world had raised or ended when another came. Records are read in any order."""

    def had_left(rank: Process) -> bool:
        end, raised_at = rank.ending.end or rank.ending.exit, rank.trouble.raised_at
        if rank.world is not world:  # it is trying again
            return True
        if rank.node != comer.node:  # it has another clock. If it has succeeded, its joining is still to be read
            return raised_at is not None or (end is not None and rank.status != 0)
        if raised_at is not None:
            return raised_at < time
        return end is not None and end.time < (time if comer.world else comer.header.started)

    return not world.joined and all(map(had_left, world.ranks.values()))
