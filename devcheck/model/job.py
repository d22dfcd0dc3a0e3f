"""All that is known of a job. Sources add to it through reading.py."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ..protocol.encoding import Record
from .gpus import Survey
from .processes import Ending, GpuUse
from .samples import TrainedModel
from .scripts import Scripts
from .sequences import Memo
from .stack_samples import StackSample
from .world import Process, Trouble, World

R = TypeVar("R", bound=Record)

MOST_EVENTS = 10_000  # of each kind


class Moment(NamedTuple):
    """A point in one process's course. ordering.py compares two."""

    process: Process
    operations: int  # that it had issued
    serial: int  # which orders its moments between two operations


@dataclass(frozen=True)
class Event(Generic[R]):
    record: R
    moment: Moment


class SilentNode(NamedTuple):
    host: str
    ranks: list[int]


@dataclass
class Setting:
    """What devcheck knows of the job from the outside."""

    virtual: bool = False  # it runs on virtual GPUs
    slurm_step: str | None = None  # that devcheck itself runs in,
    test: str = ""  # and the test


@dataclass
class Outside:
    """What sources other than the ranks' own records have seen."""

    survey: Survey = field(default_factory=Survey)  # NVML's latest
    stacks: dict[int, StackSample] = field(default_factory=dict)  # by rank, of a job that has no agent
    sees_all_ranks: bool = False  # in `stacks`
    silent_nodes: list[SilentNode] = field(default_factory=list)
    unobserved: list[str] = field(default_factory=list)  # the commands of processes that run torch without the agent


class Job:
    def __init__(self, setting: Setting | None = None, folder: str = "") -> None:
        self.setting, self.outside, self.scripts = setting or Setting(), Outside(), Scripts(folder)
        self.processes: list[Process] = []
        self.worlds: list[World] = []
        self.spans_nodes = False  # the records of other nodes are read too
        self.versions: dict[str, str] = {}
        self.notices: dict[str, None] = {}
        self.memo = Memo()
        self.grown: set[World] = set()  # those with operations that are not compared yet
        self._events: dict[type, deque[Event[Any]]] = {}
        self._serial = 0
        self._by_pid: dict[tuple[str, int | None], Process] = {}

    def add(self, process: Process) -> None:
        self.processes.append(process)
        self.spans_nodes |= bool(process.node)
        self.memo.clear()
        if process.pid is not None:
            self._by_pid[process.node, process.pid] = process

    def forget_finished(self, runner: Process | None) -> None:
        """Between two tests. Their runner begins anew, unless it is in a world that goes on."""

        def goes_on(world: World) -> bool:
            others = [each for each in world.ranks.values() if each is not runner] or list(world.ranks.values())
            return any(each.world is world and not each.is_over and not each.has_left for each in others)

        self.worlds = list(filter(goes_on, self.worlds))
        ranks = {each for world in self.worlds for each in world.ranks.values()}
        self.processes = [each for each in self.processes if each in ranks or not each.is_over]
        self._by_pid = {(each.node, each.pid): each for each in self.processes}
        for process in set(self.processes) - ranks:
            process.world, process.rank, process.trouble, process.gpus = None, None, Trouble(), GpuUse()
        if runner:
            runner.ending, runner.role.is_launcher = Ending(), False
        for kind, events in self._events.items():
            self._events[kind] = deque((each for each in events if each.moment.process in ranks), MOST_EVENTS)
        self.outside.unobserved.clear()
        self.memo.clear()

    def find(self, node: str, pid: int | None) -> Process | None:
        return self._by_pid.get((node, pid))

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Nearest first, as far as they have records. A later process with a parent's PID is not that parent."""
        while (
            parent := self.find(process.node, process.header.parent)
        ) and parent.header.started < process.header.started:
            yield (process := parent)

    def keep(self, process: Process, record: Record) -> None:
        self._serial += 1
        event = Event(record, Moment(process, process.operations, self._serial))
        self._events.setdefault(type(record), deque(maxlen=MOST_EVENTS)).append(event)

    def events(self, kind: type[R]) -> Sequence[Event[R]]:
        """The latest records of a kind that the model has no place of its own for."""
        return self._events.get(kind, ())

    def compare(self) -> None:
        """Line up what has been read since the last time."""
        self.memo.clear()
        for world in self.grown:
            for sequence in world.sequences.values():
                if sequence.kind != "creation" and not sequence.is_loosely_matched:
                    sequence.check(self.observed(world, sequence.members))
        self.grown.clear()

    def observed(self, world: World, members: tuple[int, ...]) -> Sequence[int]:
        """The members whose records are to be had."""
        if self.spans_nodes or world.is_whole:
            return members
        return [rank for rank in members if rank in world.ranks or world.is_local(rank)]

    @property
    def ranks(self) -> int:
        return max(
            (len(world.ranks) for world in self.worlds), default=len(self.outside.stacks) or int(bool(self.versions))
        )

    @property
    def models(self) -> list[TrainedModel]:
        return [model for world in self.worlds for group in world.groups.values() for model in group.models.values()]

    @property
    def collectives(self) -> int:
        return sum(each.length for world in self.worlds for each in world.sequences.values() if each.kind != "creation")
