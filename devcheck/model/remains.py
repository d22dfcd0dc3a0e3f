"""What a dead job has left in its logs and dumps. Any part may be missing, so nothing here is implied by silence."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol.values import Failure, Signature, Stack
from .job import Job

DEFAULT_GROUP = "0"
MOST_RANKS = 1 << 18


class Quote(NamedTuple):
    file: str
    line: int  # 0 in a dump
    text: str


@dataclass
class Pending:
    """The first operation that a rank had not finished."""

    quote: Quote
    name: str  # of the operation, as the input has it
    number: int  # within its group
    signature: Signature
    group: str = ""  # its name, if that is known
    group_rank: int | None = None
    group_size: int | None = None
    peer: int | None = None  # of a send or receive
    frames: Stack = ()

    @property
    def is_unpaired(self) -> bool:
        """Nothing shows which of the others' operations it pairs with. Messages are numbered apart from collectives."""
        return self.peer is None and (not self.number or self.signature.operation in ("send", "recv", "coalesced"))


class Meeting(NamedTuple):
    """One operation that was waited in, and where its other members were, as far as that is known."""

    waiters: dict[int, Pending]
    members: list[int] | None
    absent: dict[int, Quote | None]  # had not come to it. Without a quote, no line says so in words
    past: set[int]  # had finished it

    @property
    def first(self) -> Pending:
        return next(iter(self.waiters.values()))


class Raised(NamedTuple):
    rank: int | None
    failure: Failure
    quote: Quote


class Exit(NamedTuple):
    rank: int | None
    status: int
    quote: Quote
    frames: Stack = ()


class Progress(NamedTuple):
    """The numbers of a rank's last operations in one group."""

    enqueued: int
    completed: int
    quote: Quote


@dataclass
class Remains:
    size: int | None = None  # of the world
    heard: set[int] = field(default_factory=set)  # the ranks that anything is from
    dumped: set[int] = field(default_factory=set)
    members: dict[str, list[int]] = field(default_factory=dict)  # by group
    pending: dict[int, Pending] = field(default_factory=dict)
    progress: dict[tuple[int, str], Progress] = field(default_factory=dict)  # by rank and group
    issued: dict[tuple[str, int], dict[int, Pending]] = field(default_factory=dict)  # by group and number, then rank
    named_late: dict[int, Quote] = field(default_factory=dict)  # by the backend itself
    raised: list[Raised] = field(default_factory=list)  # and not caught
    exits: list[Exit] = field(default_factory=list)  # less those that a launcher has caused
    launched: int = 0  # the processes that launchers are seen to end or to lose
    root_causes: set[int] = field(default_factory=set)  # as torchrun sees them
    network: dict[str, Quote] = field(default_factory=dict)  # NCCL's complaints, by host
    stuck_watchdogs: list[Quote] = field(default_factory=list)
    unclear: list[Quote] = field(default_factory=list)  # a launcher's own errors, and others that may have been fatal
    out_of_memory: Quote | None = None  # on a host, as Slurm says
    from_outside: Quote | None = None  # a scheduler or a user has ended it
    notices: list[str] = field(default_factory=list)
    # Once all files are read.
    meetings: list[Meeting] = field(default_factory=list)
    job: Job = field(default_factory=Job)  # with a group for each meeting, named by its place in that list
