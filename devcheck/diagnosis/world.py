"""The processes of a job, and the worlds that they meet in."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from . import records as r
from .lines import Call, Group, Line
from .samples import Series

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
        return self.setting("TORCHELASTIC_RESTART_COUNT") or 0

    @property
    def may_restart(self) -> bool:
        return (self.setting("TORCHELASTIC_MAX_RESTARTS") or 0) > self.attempt

    @property
    def now(self) -> r.State | None:
        """Its state, unless that is older than its records."""
        current = self.state and not self.is_over and self.state.operations == self.operations
        return self.state if current else None

    def operations_of(self, tickets: Iterable[r.Ticket]) -> list[Operation]:
        return [Operation(*self.lanes[lane], position) for lane, position in tickets if lane in self.lanes]


@dataclass(eq=False)
class World:
    """The ranks of one `init_process_group`."""

    place: tuple[str, int]
    host: str
    size: int
    ranks: dict[int, Process] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)  # as each rank has it
    joined: bool = False
    groups: dict[tuple[str, tuple[int, ...]], Group] = field(default_factory=dict)
    lines: dict[tuple, Line] = field(default_factory=dict)
    series: dict[tuple[Group, str], Series] = field(default_factory=dict)
    exempt: set[tuple[Group, int]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.whole = self.group("world", tuple(range(self.size)))

    def group(self, name: str, members: tuple[int, ...]) -> Group:
        if (name, members) not in self.groups:
            self.groups[name, members] = Group(self, name, members)
        return self.groups[name, members]

    @property
    def blind(self) -> bool:
        return any(process.blind for process in self.ranks.values())

    def is_local(self, rank: int) -> bool:
        """Whether a rank runs on a node whose records are read."""
        placed = False
        for seen, process in self.ranks.items():
            local_rank, local_size = process.setting("LOCAL_RANK"), process.setting("LOCAL_WORLD_SIZE")
            if local_rank is not None and local_size is not None:
                placed = True
                if 0 <= rank - (seen - local_rank) < local_size:
                    return True
        by_scheduler = any("SLURM_PROCID" in process.header.seat for process in self.ranks.values())
        return not placed and not by_scheduler and (self.host.startswith(_LOOPBACK) or not self.host)

    def line(self, group: Group, kind: str, members: tuple[int, ...], on_stream: bool = False, tag: int = 0) -> Line:
        key = (group, kind, members if kind == "channel" else (), on_stream, tag)
        if key not in self.lines:
            self.lines[key] = Line(group, members, kind, on_stream, tag)
        return self.lines[key]
