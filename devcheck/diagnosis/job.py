"""All that is known of a watched command, built up from its processes' records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import records as r
from .lines import Call, Group, Line
from .samples import SERIES
from .transport import blames_peer
from .world import Process, World

ANY_SOURCE = -1
MOST_INTERNED = 50_000
MOST_PASSES = 8


class Job:
    def __init__(self, virtual: bool = False) -> None:
        self.virtual = virtual
        self.spans_nodes = False  # the records of other nodes are read too
        self.slurm_step: str | None = None  # that devcheck itself runs in
        self.notices: dict[str, None] = {}
        self.processes: list[Process] = []
        self.worlds: list[World] = []
        self.versions: dict[str, str] = {}
        self.faults: list[r.FaultRecord] = []
        self.unwatched: dict[str, None] = {}
        self.memo: dict[object, Any] = {}  # see `World.remember`
        self.files: set[str] = set()  # the user's, as far as the records name them
        self._by_pid: dict[tuple[str, int], Process] = {}
        self._statuses: dict[tuple[str, int], r.EndedRecord] = {}  # of processes whose records are not read yet
        self._deadlines: dict[tuple[str, int], float] = {}  # likewise
        self._interned: dict[Call, Call] = {}
        self._grown: set[World] = set()

    def add(self, header: r.ProcessRecord, node: str = "") -> Process:
        process = Process(header, node, end=self._statuses.pop((node, header.pid), None))
        process.deadline_s = self._deadlines.pop((node, header.pid), None)
        self.processes.append(process)
        self.spans_nodes |= bool(node)
        self.memo.clear()
        self._by_pid[node, header.pid] = process
        return process

    @property
    def ranks(self) -> int:
        return max((len(world.ranks) for world in self.worlds), default=int(bool(self.versions)))

    @property
    def collectives(self) -> int:
        return sum(line.length for world in self.worlds for line in world.lines.values() if line.kind != "creation")

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Nearest first, as far as they have records."""
        while (
            parent := self.find(process.node, process.header.parent)
        ) and parent.header.started < process.header.started:
            yield (process := parent)

    def find(self, node: str, pid: int | None) -> Process | None:
        return self._by_pid.get((node, pid or 0))

    def ended(self, node: str, record: r.EndedRecord) -> None:
        self.memo.clear()
        process = self.find(node, record.pid)
        self._deadlines.pop((node, record.pid), None)
        if process is None:
            self._statuses[node, record.pid] = record
            if len(self._statuses) > MOST_INTERNED:
                del self._statuses[next(iter(self._statuses))]
        elif process.end is None:
            process.end = record
        else:
            known = process.end
            status = record.status if known.status is None else known.status
            process.end = r.EndedRecord(known.pid, min(known.time, record.time), status, known.frames or record.frames)
        self._note_files(record.frames)

    def read(self, process: Process, records: Iterable[r.AnyRecord]) -> None:
        calls, issued, call = process.calls, 0, process.last_call
        for record in records:
            if type(record) is int:
                lane, call = calls[record]
                lane.append(call)
                issued += 1
            else:
                self._apply(process, record)
        process.operations += issued
        process.last_call = call
        self.memo.clear()
        if process.world:
            self._grown.add(process.world)

    def resume(self, process: Process, operations: int, restated: Iterable[r.AnyRecord]) -> None:
        """Go on after records that were deleted before they were read."""
        for record in restated:
            is_known = isinstance(record, r.WorldRecord) and record.time == process.joined_at
            self.read(process, [record] * (not is_known))
        process.operations, process.has_unread = operations, True

    def observe(self, process: Process, state: r.State) -> None:
        if process.state is None or process.state.operations != state.operations:
            process.quiet_since = state.time - state.still_s
        process.state = state
        self.memo.clear()
        self._note_files(state.frames)

    def check(self) -> None:
        """Compare what has been read since the last time."""
        self.memo.clear()
        for world in self._grown:
            for line in world.lines.values():
                if line.kind != "creation" and not loosely_matched(line):
                    line.check(self._expected(world, line.members))
        self._grown.clear()

    def _expected(self, world: World, members: tuple[int, ...]) -> Sequence[int]:
        """The ranks whose records are to be had."""
        if self.spans_nodes or world.is_whole:
            return members
        return [rank for rank in members if rank in world.ranks or world.is_local(rank)]

    def _apply(self, process: Process, record: r.AnyRecord) -> None:
        match record:
            case r.CallRecord():
                self._define(process, record)
            case r.LaneRecord() if process.rank is not None:
                line = self._line(process, record.group, record.on_stream, record)
                process.lanes[record.id] = (line, process.rank)
                line.skip_to(process.rank, record.count)
            case r.PassRecord():
                for line, rank in process.lanes.values():
                    line.passes[rank] = [*line.passes.get(rank, ())[-MOST_PASSES:], line.count(rank)]
            case r.DeadlineRecord():
                if (child := self.find(process.node, record.pid)) and not child.is_over:
                    child.deadline_s = record.seconds
                else:
                    self._deadlines[process.node, record.pid] = record.seconds
            case r.RelayedRecord():
                process.relayed_at = record.time
            case r.ReplicaRecord() if group := process.groups.get(record.group):
                group.world.models[group, record.model] = record.sharded
            case r.VersionsRecord():
                process.runs_torch = True
                self.versions.update(python=process.header.python, **record.packages)
            case r.LauncherRecord():
                process.is_launcher = True
            case r.ChildRecord():
                process.is_child, process.spawn_index = True, record.index
            case r.UnwatchedRecord():
                self.unwatched[record.operator or f"the backend {record.backend}"] = None
            case r.WorldRecord():
                self._seat(process, record)
            case r.JoinedRecord() if process.world:
                process.world.joined = True
            case r.GroupRecord() if process.world and process.rank is not None:
                # Ranks that differ on the size of the world still meet in one.
                group = (
                    process.world.whole if record.name == "world" else process.world.group(record.name, record.members)
                )
                process.groups[record.id], group.backend = group, record.backend
                if record.timeout:
                    group.timeouts[process.rank] = record.timeout
            case r.CreationRecord() if process.rank is not None:
                group = process.groups[record.group]
                line = group.world.line(group, "creation", group.members, tag=record.step)
                earlier = line.calls.get(process.rank, []) if record.step else []
                line.calls[process.rank] = [*earlier, self._intern(Call(r.Signature(record.operation), record.spot))]
                process.lanes[record.lane] = (line, process.rank)
                process.operations += 1
            case r.RefusedRecord():
                for line, rank, position in process.operations_of([record.ticket]):
                    process.refused = line.call(rank, position)
                    line.remove(rank, position)
            case r.FailedRecord():
                operations = process.operations_of(record.tickets)
                process.failed, process.raised_at = operations if blames_peer(record.message) else [], record.time
                process.timed_out = "timed out" in record.message.lower() or "timeout" in record.message.lower()
                for line in {operation.line for operation in operations}:
                    line.break_at(max(each.position for each in operations if each.line is line))
            case r.LeaveRecord() if process.rank is not None:
                group = process.groups[record.group]
                group.left[process.rank] = record.spot
                if group is group.world.whole:
                    process.left = record.spot
                self._note_spot(record.spot)
                for line, _ in process.lanes.values() if record.aborted else ():
                    if line.kind != "creation" and group in (line.group, group.world.whole):
                        line.break_at(min(map(line.count, line.members)) - 1)
            case r.CrashRecord():
                process.crash = process.crash or record
                self._note_spot(r.Spot(unwinding=record.failure))
            case r.ExitRecord():
                process.exit = record
                self._note_spot(r.Spot(record.frames, unwinding=record.unwinding))
            case r.EndedRecord():
                self.ended(process.node, record)
            case r.GpuRecord():
                process.gpus.setdefault(record.event, {}).setdefault(record.uuid, record)
                self._note_files(record.frames)
            case r.Sample() if process.rank is not None:
                self._sample(process.groups[record.group], process.rank, record)
            case r.ExemptRecord():
                group = process.groups[record.group]
                group.world.exempt.add((group, record.model))
            case r.NoticeRecord():
                self.notices[record.text] = None
            case r.FaultRecord():
                self.faults.append(record)
                process.blind = True

    def _sample(self, group: Group, rank: int, record: r.Sample) -> None:
        world, key = group.world, (group, record.series)
        if key not in world.series:
            world.series[key] = SERIES[type(record)]()
        world.series[key].add(rank, record, observed=len(self._expected(world, group.members)))
        self._note_files(record.frames + getattr(record, "logged_at", ()))

    def _seat(self, process: Process, record: r.WorldRecord) -> None:
        """One port serves one job after another: a rank belongs to the first that still has room for it."""
        place = (record.place, process.attempt)
        for world in self.worlds:
            has_room = record.rank not in world.ranks and (record.size == world.size or not world.joined)
            if world.place == place and has_room and not _given_up_before(world, process, record.time):
                break
        else:
            world = World(place, record.host, record.size, self.memo)
            self.worlds.append(world)
        if process.world:
            self._grown.add(process.world)
        world.ranks[record.rank], world.sizes[record.rank] = process, record.size
        process.world, process.rank, process.left = world, record.rank, None
        process.failed, process.raised_at, process.joined_at = [], None, record.time
        world.began[process.node] = min(record.time, world.began.get(process.node, record.time))
        self.memo.clear()

    def _line(self, process: Process, group_id: int, on_stream: bool, call: r.Signature | r.LaneRecord) -> Line:
        group, rank = process.groups[group_id], process.rank or 0
        if call.operation == "creation":
            return group.world.line(group, "creation", group.members, tag=call.tag)
        if call.operation not in ("send", "recv"):
            return group.world.line(group, "collective", group.members, on_stream)
        peer = ANY_SOURCE if call.peer is None else call.peer
        ends = (rank, peer) if call.operation == "send" else (peer, rank)
        if peer in (ANY_SOURCE, rank):
            group.open_receivers.add((ends[1], call.tag))
        return group.world.line(group, "channel", ends, on_stream, call.tag)

    def _define(self, process: Process, record: r.CallRecord) -> None:
        signature, rank = record.signature, process.rank or 0
        spot = process.calls[record.spot][1].spot if isinstance(record.spot, int) else record.spot
        line = self._line(process, record.group, record.on_stream, signature)
        line.group.trades |= (signature.operation == "send" and spot.in_forward) or signature.operation == "all_to_all"
        line.uneven = line.uneven or bool(signature.gives or signature.takes)
        process.unwound = spot.unwinding or process.unwound
        process.lanes[record.lane] = (line, rank)
        process.calls[record.id] = (line.calls.setdefault(rank, []), self._intern(Call(signature, spot)))

    def _intern(self, call: Call) -> Call:
        """Equal calls become one object, so that comparing ranks is comparing pointers."""
        known = self._interned.get(call)
        if known is None:
            if len(self._interned) >= MOST_INTERNED:
                self._interned.clear()
            known = self._interned[call] = call
            self._note_spot(call.spot)
        return known

    def _note_spot(self, spot: r.Spot) -> None:
        self._note_files(spot.frames + spot.logged_at + (spot.unwinding.frames if spot.unwinding else ()))
        if spot.unwinding and spot.unwinding.misplaced and spot.unwinding.misplaced.origin:
            self.files.add(spot.unwinding.misplaced.origin.file)

    def _note_files(self, frames: r.Stack) -> None:
        self.files.update(frame.file for frame in frames)


def _given_up_before(world: World, comer: Process, time: float) -> bool:
    """Whether all who waited in this world had raised or ended when another came. Records are read in any order."""

    def had_left(rank: Process) -> bool:
        end = rank.end or rank.exit
        if rank.world is not world or rank.node != comer.node:  # it is trying again, or has another clock
            return rank.world is not world or rank.raised_at is not None or end is not None
        if rank.raised_at is not None:
            return rank.raised_at < time
        return end is not None and (comer.world is not None or end.time < comer.header.started)

    return not world.joined and all(map(had_left, world.ranks.values()))


def loosely_matched(line: Line) -> bool:
    """Once a rank receives from any source, the records cannot say which send met which receive."""
    return line.kind == "channel" and (line.members[1], line.tag) in line.group.open_receivers
