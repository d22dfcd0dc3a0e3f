"""Records of process groups, and of the operations that a rank issues in them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .encoding import Record
from .values import CallSite, OpId, Signature

MEETING, CONNECTING, SPLITTING = range(3)  # the steps in a group's making at which hosts wait for each other


@dataclass
class WorldRecord(Record, kind="world"):
    """The process calls `init_process_group`."""

    rank: int
    size: int
    host: str
    place: str  # what tells this job from the others on that host
    time: float = 0
    test: str = ""  # that is running
    is_reimported: bool = False  # the call is at the top of a script that `multiprocessing` imports again


@dataclass
class JoinedRecord(Record, kind="joined"):
    """`init_process_group` has returned."""


@dataclass
class GroupRecord(Record, kind="group"):
    """It is written again when the timeout changes."""

    id: int
    name: str  # torch's, or "world"
    members: tuple[int, ...]  # not listed for the world
    backend: str
    timeout: float | None = None
    is_split: bool = False  # from the default group's communicator
    has_others: bool = False  # more members than these, perhaps, of which a log or dump shows nothing


@dataclass
class CreationRecord(Record, kind="creation"):
    """The rank takes part in making a group."""

    group: int
    sequence: int
    operation: str
    call_site: CallSite
    step: int = MEETING


@dataclass
class CallRecord(Record, kind="call"):
    """Describes a call, and issues nothing: each issue is a line with its `id`."""

    id: int
    group: int
    sequence: int
    signature: Signature
    call_site: CallSite | int  # or the id of a call with the same one
    on_stream: bool = False  # real NCCL


@dataclass
class SequenceRecord(Record, kind="sequence"):
    """How many operations a sequence had when a segment began."""

    id: int
    group: int
    count: int
    operation: str = ""  # send, recv or creation; empty for collectives
    peer: int | None = None
    tag: int = 0  # of a creation, its step
    on_stream: bool = False


@dataclass
class RefusedRecord(Record, kind="refused"):
    """The backend rejected the operation, so it never began."""

    op_id: OpId


@dataclass
class FailedRecord(Record, kind="failed", is_lasting=True):
    """A wait for these operations raised."""

    op_ids: Sequence[OpId]
    message: str
    time: float = 0


@dataclass
class CompletedRecord(Record, kind="completed"):
    """The backend's own counter shows this operation as complete. Only dumps have it."""

    op_id: OpId


@dataclass
class LeaveRecord(Record, kind="leave"):
    """The rank destroys a group."""

    group: int
    call_site: CallSite
    aborted: bool = False  # the program has given up what was under way


@dataclass
class UnwatchedRecord(Record, kind="unwatched", is_lasting=True):
    """The job uses one of these, which the agent cannot follow."""

    backend: str = ""
    operator: str = ""
