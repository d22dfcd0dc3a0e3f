"""Worlds, their groups, and the processes that meet in them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from ..protocol import environment
from ..protocol.collectives import MEETING
from ..protocol.processes import ProcessRecord
from ..protocol.state import Launch, State
from ..protocol.training import PassEndRecord, UnreadyRecord
from ..protocol.values import CallSite, Failure, OpId
from .matching import REAL_NCCL, Call
from .processes import Ending, GpuUse, Role
from .samples import TrainedModel
from .sequences import CallTable, Memo

T = TypeVar("T")

ANY_SOURCE = -1  # the sender of a receive that takes any
KEPT_HISTORY = 2_048  # operations of each process
_LOOPBACK = ("localhost", "127.", "::1", "[::1]")

Kind = Literal["creation", "collective", "channel"]


class Scope(NamedTuple):
    """A part of a command that has a verdict of its own."""

    attempt: int = 0  # of a launcher that restarts its ranks; the same on every node
    test: str = ""


@dataclass(eq=False)
class Group:
    world: World
    name: str
    members: tuple[int, ...]
    backend: str = ""
    is_split: bool = False  # from the default group's communicator
    has_others: bool = False  # than `members`, perhaps
    trades: bool = False  # data, in an all-to-all or in sends from a model's `forward`
    left: dict[int, CallSite] = field(default_factory=dict)  # where each rank destroyed it
    timeouts: dict[int, float] = field(default_factory=dict)
    open_receivers: set[tuple[int, int]] = field(default_factory=set)  # rank and tag of receives from any source
    models: dict[int, TrainedModel] = field(default_factory=dict)

    @property
    def meeting(self) -> OpSequence:
        """The calls that make this group."""
        return self.world.sequence(self, "creation", self.members)


class OpSequence(CallTable):
    """Operations of one group that pair up in order: its collectives, or the messages from one rank to another."""

    def __init__(self, group: Group, members: tuple[int, ...], kind: Kind, on_stream: bool, tag: int) -> None:
        """The `members` of a channel are its sender and its receiver. The `tag` of a creation is its step."""
        super().__init__(members, kind, group.world.memo)
        self.group, self.on_stream, self.tag = group, on_stream, tag
        self.completed: set[int] = set()  # the positions that some member is known to have finished

    @property
    def backend(self) -> str:
        return REAL_NCCL if self.on_stream else self.group.backend

    @property
    def is_meeting(self) -> bool:
        return self.kind == "creation" and self.tag == MEETING

    @property
    def is_loosely_matched(self) -> bool:
        """Once a rank receives from any source, the records cannot say which send met which receive."""
        return self.kind == "channel" and (self.members[1], self.tag) in self.group.open_receivers


class Collective(NamedTuple):
    """All members' operations at one position. A message is a collective of two."""

    sequence: OpSequence
    position: int


class Operation(NamedTuple):
    """One rank's part in a collective."""

    sequence: OpSequence
    rank: int
    position: int

    @property
    def call(self) -> Call | None:
        return self.sequence.call(self.rank, self.position)

    @property
    def collective(self) -> Collective:
        return Collective(self.sequence, self.position)

    @property
    def world(self) -> World:
        return self.sequence.group.world


@dataclass
class Trouble:
    """The last things that went wrong in a process, whether or not it went on."""

    unwound: Failure | None = None  # the last error that it issued an operation under
    failed: list[Operation] = field(default_factory=list)  # of its last wait that raised for want of a peer
    raised_at: float | None = None  # in a wait, for any reason
    timed_out: bool = False  # that wait did
    refused: Call | None = None  # its last call that the backend rejected
    unready: UnreadyRecord | None = None  # the parameters that DDP's last error was about


@dataclass
class Trace:
    """What the numbers in a process's records stand for, and the order of its latest operations."""

    groups: dict[int, Group] = field(default_factory=dict)
    sequences: dict[int, tuple[OpSequence, int]] = field(default_factory=dict)  # with its rank in each
    calls: dict[int, tuple[list[Call], Call]] = field(default_factory=dict)  # with the list that it is issued into
    sequence_of_call: dict[int, OpSequence] = field(default_factory=dict)
    history: deque[OpSequence | None] = field(default_factory=lambda: deque(maxlen=KEPT_HISTORY))  # None: refused
    last_call: Call | None = None
    joined_at: float | None = None  # its present world
    pass_end: PassEndRecord | None = None  # its latest
    has_unread: bool = False  # some of its records were deleted before they were read


@dataclass(eq=False)
class Process:
    header: ProcessRecord
    node: str = ""  # empty for this one
    world: World | None = None
    rank: int | None = None
    operations: int = 0  # issued so far
    state: State | None = None
    quiet_since: float = 0  # it has issued nothing since then
    silent_s: float = 0  # since its agent last reported, once that is unusually long
    blind: bool = False  # its records have a gap
    role: Role = field(default_factory=Role)
    ending: Ending = field(default_factory=Ending)
    trouble: Trouble = field(default_factory=Trouble)
    gpus: GpuUse = field(default_factory=GpuUse)
    trace: Trace = field(default_factory=Trace)

    @property
    def pid(self) -> int | None:
        return self.header.pid

    @property
    def is_silent(self) -> bool:
        return self.silent_s > 0

    @property
    def is_over(self) -> bool:
        return self.ending.exit is not None or self.ending.end is not None

    @property
    def has_left(self) -> bool:
        """It has destroyed its default group."""
        return self.world is not None and self.rank in self.world.whole.left

    @property
    def status(self) -> int | None:
        end, exit = self.ending.end, self.ending.exit
        return end.status if end and end.status is not None else exit.status if exit else None

    @property
    def assigned_rank(self) -> int | None:
        """Its rank, or the one that its launcher meant it to have."""
        known = self.rank if self.rank is not None else self.role.spawn_index
        return known if known is not None or self.role.is_child else environment.rank_in(self.header.environment)

    def setting(self, name: str) -> int | None:
        return environment.number_in(self.header.environment, name)

    @cached_property
    def attempt(self) -> int:
        return environment.number_in(self.header.environment, environment.ROUND, "TORCHELASTIC_RESTART_COUNT") or 0

    @property
    def scope(self) -> Scope:
        return self.world.scope if self.world else Scope(self.attempt, environment.test_in(self.header.environment))

    @property
    def may_restart(self) -> bool:
        return (self.setting("TORCHELASTIC_MAX_RESTARTS") or 0) > (self.setting("TORCHELASTIC_RESTART_COUNT") or 0)

    @property
    def now(self) -> State | None:
        """Its state, unless that is older than its records."""
        current = self.state and self.state.operations == self.operations and not self.is_over
        return self.state if current else None

    def operations_in(self, launch: Launch) -> list[Operation]:
        """Less those of a group that was aborted, which torch may go on listing."""
        return [each for each in self.operations_of(launch.op_ids) if not each.sequence.is_broken_before(each.position)]

    def operations_of(self, op_ids: Iterable[OpId]) -> list[Operation]:
        known = self.trace.sequences
        return [Operation(*known[sequence], position) for sequence, position in op_ids if sequence in known]


@dataclass(eq=False)
class World:
    """The ranks of one `init_process_group`."""

    place: str  # where they meet
    host: str
    size: int
    scope: Scope = Scope()
    memo: Memo = field(default_factory=Memo)  # its job's
    began: dict[str, float] = field(default_factory=dict)  # on each node, by its clock
    ranks: dict[int, Process] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)  # as each rank has it
    joined: bool = False
    is_of_helpers: bool = False  # of `multiprocessing`, which join as they import the script
    groups: dict[tuple[str, tuple[int, ...]], Group] = field(default_factory=dict)
    namesakes: dict[str, list[Group]] = field(default_factory=dict)  # groups by torch's name
    sequences: dict[tuple, OpSequence] = field(default_factory=dict)
    _kept: dict[type, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.whole = self.group("world", tuple(range(self.size)))

    def group(self, name: str, members: tuple[int, ...]) -> Group:
        if (name, members) not in self.groups:
            self.groups[name, members] = Group(self, name, members)
            self.namesakes.setdefault(name, []).append(self.groups[name, members])
        return self.groups[name, members]

    def sequence(
        self, group: Group, kind: Kind, members: tuple[int, ...], on_stream: bool = False, tag: int = 0
    ) -> OpSequence:
        key = (group, kind, members if kind == "channel" else (), on_stream, tag)
        if key not in self.sequences:
            self.sequences[key] = OpSequence(group, members, kind, on_stream, tag)
        return self.sequences[key]

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        return self.memo.remember(key, compute)

    def kept(self, kind: type[T]) -> T:
        """This world's one object of a class, for what must be remembered from one verdict to the next."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        return self._kept[kind]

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
        by_scheduler = any("SLURM_PROCID" in process.header.environment for process in self.ranks.values())
        has_processes = all(process.pid is not None for process in self.ranks.values())
        if not nodes and not by_scheduler and has_processes and (self.host.startswith(_LOOPBACK) or not self.host):
            return range(self.size)
        return {rank for node in nodes for rank in node}
