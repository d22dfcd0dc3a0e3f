"""The processes of a job, and the worlds that they meet in."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from . import records as r
from .lines import Call, Group, Line
from .samples import Series

if TYPE_CHECKING:
    from .delays import Delay

T = TypeVar("T")

_LOOPBACK = ("localhost", "127.", "::1", "[::1]")


class Operation(NamedTuple):
    line: Line
    rank: int
    position: int

    @property
    def call(self) -> Call | None:
        return self.line.call(self.rank, self.position)


@dataclass(eq=False)
class Process:
    header: r.ProcessRecord
    node: str = ""
    runs_torch: bool = False
    is_launcher: bool = False
    is_child: bool = False
    spawn_index: int | None = None
    world: World | None = None
    rank: int | None = None
    operations: int = 0
    state: r.State | None = None
    last_call: Call | None = None
    quiet_since: float = 0  # it has issued nothing since then
    silent_s: float = 0  # since its agent last reported, once that is unusually long
    deadline_s: float | None = None  # for which its parent waits for it
    relayed_at: float | None = None  # when a child's failure was last raised in it
    has_unread: bool = False  # some of its records were deleted before they were read
    joined_at: float | None = None  # its world
    crash: r.CrashRecord | None = None
    exit: r.ExitRecord | None = None
    end: r.EndedRecord | None = None
    left: r.Spot | None = None  # where it last destroyed the default group
    unwound: r.Failure | None = None  # the last error that it issued an operation under
    failed: list[Operation] = field(default_factory=list)  # of its last wait that raised for want of a peer
    raised_at: float | None = None  # in a wait, for any reason
    timed_out: bool = False  # that wait did
    refused: Call | None = None  # its last call that the backend rejected
    gpus: dict[str, dict[str, r.GpuRecord]] = field(default_factory=dict)  # by event and UUID
    seen_on: dict[str, r.GpuRecord] = field(default_factory=dict)  # by NVML
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    blind: bool = False  # its records have a gap
    groups: dict[int, Group] = field(default_factory=dict)
    lanes: dict[int, tuple[Line, int]] = field(default_factory=dict)
    calls: dict[int, tuple[list[Call], Call]] = field(default_factory=dict)

    @property
    def pid(self) -> int:
        return self.header.pid

    @property
    def is_silent(self) -> bool:
        return self.silent_s > 0

    @property
    def contexts(self) -> dict[str, r.GpuRecord]:
        return {**self.seen_on, **self.gpus.get("context", {})}

    @property
    def is_over(self) -> bool:
        return self.exit is not None or self.end is not None

    @property
    def status(self) -> int | None:
        if self.end and self.end.status is not None:
            return self.end.status
        return self.exit.status if self.exit else None

    @property
    def seat(self) -> int | None:
        """Its rank, or the one that its launcher meant it to have."""
        told = self.header.seat.get("RANK", self.header.seat.get("LOCAL_RANK", ""))
        known = self.rank if self.rank is not None else self.spawn_index
        return known if known is not None else int(told) if told.isdigit() and not self.is_child else None

    def setting(self, name: str) -> int | None:
        value = self.header.seat.get(name, "")
        return int(value) if value.isdigit() else None

    @property
    def attempt(self) -> int:
        """The same on every node."""
        told = self.setting("DEVCHECK_ROUND")
        return self.restarts if told is None else told

    @property
    def restarts(self) -> int:
        """Those that its own launcher has spent."""
        return self.setting("TORCHELASTIC_RESTART_COUNT") or 0

    @property
    def may_restart(self) -> bool:
        return (self.setting("TORCHELASTIC_MAX_RESTARTS") or 0) > self.restarts

    @property
    def now(self) -> r.State | None:
        """Its state, unless that is older than its records."""
        current = self.state and not self.is_over and self.state.operations == self.operations
        return self.state if current else None

    def operations_in(self, launch: r.Launch) -> list[Operation]:
        """Less those of a group that was aborted, which torch may go on listing."""
        return [each for each in self.operations_of(launch.tickets) if not each.line.is_broken_before(each.position)]

    def operations_of(self, tickets: Iterable[r.Ticket]) -> list[Operation]:
        return [Operation(*self.lanes[lane], position) for lane, position in tickets if lane in self.lanes]


@dataclass(eq=False)
class World:
    """The ranks of one `init_process_group`."""

    place: tuple[str, int]
    host: str
    size: int
    memo: dict[object, Any] = field(default_factory=dict)  # its job empties this at each change
    began: dict[str, float] = field(default_factory=dict)  # on each node, by its clock
    ranks: dict[int, Process] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)  # as each rank has it
    joined: bool = False
    groups: dict[tuple[str, tuple[int, ...]], Group] = field(default_factory=dict)
    namesakes: dict[str, list[Group]] = field(default_factory=dict)
    delays: dict[tuple[Line, int], Delay] = field(default_factory=dict)  # the latest long waits, by row
    lines: dict[tuple, Line] = field(default_factory=dict)
    series: dict[tuple[Group, str], Series] = field(default_factory=dict)
    models: dict[tuple[Group, int], bool] = field(default_factory=dict)  # data-parallel ones: whether each is sharded
    exempt: set[tuple[Group, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.whole = self.group("world", tuple(range(self.size)))

    def group(self, name: str, members: tuple[int, ...]) -> Group:
        if (name, members) not in self.groups:
            self.groups[name, members] = Group(self, name, members)
            self.namesakes.setdefault(name, []).append(self.groups[name, members])
        return self.groups[name, members]

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """For an answer that takes a pass over the ranks, and that each of them asks for."""
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    @property
    def is_whole(self) -> bool:
        """Whether every rank's records are read."""
        return len(self.ranks) == self.size

    @property
    def blind(self) -> bool:
        return self.remember(("blind", self), lambda: any(process.blind for process in self.ranks.values()))

    def is_local(self, rank: int) -> bool:
        """Whether a rank runs on a node whose records are read."""
        return rank in self.remember(("local", self), self._local_ranks)

    def _local_ranks(self) -> Container[int]:
        nodes = {
            range(rank - local_rank, rank - local_rank + local_size)
            for rank, process in self.ranks.items()
            if (local_rank := process.setting("LOCAL_RANK")) is not None
            and (local_size := process.setting("LOCAL_WORLD_SIZE")) is not None
        }
        by_scheduler = any("SLURM_PROCID" in process.header.seat for process in self.ranks.values())
        if not nodes and not by_scheduler and (self.host.startswith(_LOOPBACK) or not self.host):
            return range(self.size)
        return {rank for node in nodes for rank in node}

    def line(self, group: Group, kind: str, members: tuple[int, ...], on_stream: bool = False, tag: int = 0) -> Line:
        key = (group, kind, members if kind == "channel" else (), on_stream, tag)
        if key not in self.lines:
            self.lines[key] = Line(group, members, kind, on_stream, tag)
        return self.lines[key]
