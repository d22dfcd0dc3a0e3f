"""The records that the agent and the supervisor write. A bare number among them issues that `CallRecord` once more."""

from typing import Literal, NamedTuple

from msgspec import Raw, Struct


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first
Ticket = tuple[int, int]  # one issued operation: its lane, and its position there


class Branch(NamedTuple):
    """A test or a loop that a rank has gone through to make a call."""

    depth: int  # of its frame in the stack
    line: int
    offset: int  # in the function's bytecode
    is_loop: bool
    jumped: bool  # which way it went


Origin = Literal["program", "package", "torch", "native"]


class Misplaced(Struct, frozen=True):
    """The tensor that an error about devices is most likely about."""

    device: str
    other: str = ""  # the device that it met
    how: str = ""  # the call that put it there,
    origin: Frame | None = None  # and where
    name: str = ""
    why: str = ""  # what kind of holder kept it from being moved
    holder: str = ""
    holder_type: str = ""
    in_replica: bool = False


class Failure(Struct, frozen=True):
    type: str
    message: str
    frames: Stack
    traceback: str
    causes: tuple[str, ...] = ()
    misplaced: Misplaced | None = None
    origins: tuple[Origin, ...] = ()  # who raised it, and who raised each cause

    @property
    def chain(self) -> list[tuple[str, Origin]]:
        """The text and origin of this error and of its causes, newest first."""
        texts = [f"{self.type}: {self.message}", *self.causes]
        return [(text, self.origins[at] if at < len(self.origins) else "native") for at, text in enumerate(texts)]


class Spot(Struct, frozen=True, cache_hash=True):
    """Where a call comes from, and what it is for."""

    frames: Stack = ()  # the user's
    entry: str = ""  # the library function that the user's line calls
    within: str = ""  # the framework's hook or step
    purpose: str = ""
    route: int = 0  # a digest of the libraries' frames
    metric: str = ""
    name: str = ""
    state: str = ""
    key: str = ""
    logged_at: Stack = ()
    unwinding: Failure | None = None
    branches: tuple[Branch, ...] = ()  # in `frames`, innermost first
    logged_branches: tuple[Branch, ...] = ()  # in `logged_at`
    labels: tuple[int, ...] = ()  # of the metric; see agent/metrics.py
    other_labels: tuple[int, ...] = ()
    in_forward: bool = False  # of a module or an autograd function


class Signature(Struct, frozen=True):
    """What must agree between the ranks. Ranks are global."""

    operation: str
    sync: bool = False
    timeout: float | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    reduction: str = ""
    dtype: str = ""
    item_bytes: int = 0
    shape: tuple[int, ...] = ()
    count: int = 0  # elements to and from each peer,
    gives: tuple[int, ...] = ()  # unless they are listed by peer
    takes: tuple[int, ...] = ()
    aborts: bool = False  # its group's timeout ends the process, and raises nothing


class Record(Struct, tag_field="record"):
    pass


class ProcessRecord(Record, tag="process"):
    pid: int
    started: float = 0  # like every time here, on its node's monotonic clock
    parent: int = 0
    identity: str = ""  # see agent/identity.py
    program: tuple[str, ...] = ()
    python: str = ""
    seat: dict[str, str] = {}


class VersionsRecord(Record, tag="versions"):
    packages: dict[str, str]


class LauncherRecord(Record, tag="launcher"):
    pass


class ChildRecord(Record, tag="child"):
    index: int | None  # among the children of `mp.spawn`


class UnwatchedRecord(Record, tag="unwatched"):
    """The job uses one of these, which the agent cannot follow."""

    backend: str = ""
    operator: str = ""


class WorldRecord(Record, tag="world"):
    rank: int
    size: int
    host: str
    place: str
    time: float = 0


class JoinedRecord(Record, tag="joined"):
    pass


class GroupRecord(Record, tag="group"):
    id: int
    name: str
    members: tuple[int, ...]  # not listed for the world
    backend: str
    timeout: float | None = None


class CreationRecord(Record, tag="creation"):
    group: int
    lane: int
    operation: str
    spot: Spot
    step: int = 0  # 0: its members meet; 1: NCCL connects them; 2: NCCL splits another group from this one


class CallRecord(Record, tag="call"):
    id: int
    group: int
    lane: int
    signature: Signature
    spot: Spot | int  # or the number of a call with the same one
    on_stream: bool = False  # real NCCL


class LaneRecord(Record, tag="lane"):
    """How many operations a lane had when a segment began."""

    id: int
    group: int
    count: int
    operation: str = ""  # send, recv or creation; empty for collectives
    peer: int | None = None
    tag: int = 0
    on_stream: bool = False


class NextRecord(Record, tag="next"):
    """The records go on in the next segment."""


class ResumeRecord(Record, tag="resume"):
    """What a reader needs if it has missed the segment before this one."""

    operations: int
    records: Raw  # a list of other records


class PassRecord(Record, tag="pass"):
    """A DataLoader has given the first batch of a pass over its data."""


class RefusedRecord(Record, tag="refused"):
    """The backend rejected the operation, so it never began."""

    ticket: Ticket


class FailedRecord(Record, tag="failed"):
    """A wait for these operations raised."""

    tickets: list[Ticket]
    message: str
    time: float = 0


class LeaveRecord(Record, tag="leave"):
    group: int
    spot: Spot
    aborted: bool = False  # the program has given up what was under way


class CrashRecord(Record, tag="crash"):
    failure: Failure
    time: float


class ExitRecord(Record, tag="exit"):
    """Python has run its last line. The other fields tell of the last call of `sys.exit` or `os._exit`."""

    time: float
    status: int | None = None
    frames: Stack = ()
    unwinding: Failure | None = None
    steps: int = 0  # as in `State`
    forwards: int = 0


class DeadlineRecord(Record, tag="deadline"):
    """The process waits for a child with a timeout."""

    pid: int
    seconds: float


class RelayedRecord(Record, tag="relayed"):
    """A child's failure has been raised in this process."""

    time: float


class EndedRecord(Record, tag="ended"):
    """Another process is dead. A negative status is a signal."""

    pid: int
    time: float
    status: int | None = None
    frames: Stack = ()


class GpuRecord(Record, tag="gpu"):
    """The first time that a process has a context on a GPU, works on it, or uses it in a collective."""

    event: Literal["context", "working", "collective"]
    uuid: str
    index: int | None = None  # as in `cuda:N`
    name: str = ""
    number: int | None = None  # on the node
    how: str = ""
    frames: Stack = ()


class ReplicaRecord(Record, tag="replica"):
    """A model is trained data-parallel."""

    group: int
    model: int
    sharded: bool = False


class Sample(Record):
    """The `count`th of a series, to compare with the same one of the group's other ranks."""

    group: int
    series: str  # begins with the number of the model within the group
    count: int
    frames: Stack


class BatchRecord(Sample, tag="batch"):
    digest: int  # of the model's inputs,
    loaded: int | None = None  # of what a DataLoader gave last,
    output: int | None = None  # of the model's output,
    loss: int | None = None  # and of what `backward()` began at


class WeightsRecord(Sample, tag="weights"):
    """At one of the first forwards. Its count is the number of collectives in the group so far."""

    names: list[str]
    before: list[int]  # a digest for each name


class StepRecord(WeightsRecord, tag="step"):
    after: list[int]
    gradients: list[int]
    unreduced: list[int]  # the positions of those that DDP does not know to train
    rates: list[float]
    wrapped: bool  # a forward went through DDP since the last step
    synced: bool  # the last one was outside `no_sync`
    forwards: int = 0  # through DDP, so far


class EndRecord(WeightsRecord, tag="end"):
    """After an optimizer's last step. The program may have changed the parameters since, but not the glimpses."""

    steps: int
    glimpsed: list[tuple[str, int]]  # a parameter, and the step after which a few of its elements were copied
    glimpses: list[int]  # a digest for each
    exchanged: bool  # collectives since the last step were large enough to have averaged the parameters


class DecisionRecord(Sample, tag="decision"):
    drives: str
    key: str
    value: str
    logged_at: Stack = ()


class ExemptRecord(Record, tag="exempt"):
    """Only in folders saved by 0.1.0, which stopped sampling a model that it took to differ on purpose."""

    group: int
    model: int


class NoticeRecord(Record, tag="notice"):
    text: str


class FaultRecord(Record, tag="fault"):
    """An error of the agent's own."""

    where: str
    traceback: str = ""


AnyRecord = (
    int
    | ProcessRecord
    | VersionsRecord
    | LauncherRecord
    | ChildRecord
    | UnwatchedRecord
    | WorldRecord
    | JoinedRecord
    | GroupRecord
    | CreationRecord
    | CallRecord
    | LaneRecord
    | NextRecord
    | ResumeRecord
    | PassRecord
    | DeadlineRecord
    | RelayedRecord
    | ReplicaRecord
    | EndRecord
    | RefusedRecord
    | FailedRecord
    | LeaveRecord
    | CrashRecord
    | ExitRecord
    | EndedRecord
    | GpuRecord
    | BatchRecord
    | WeightsRecord
    | StepRecord
    | DecisionRecord
    | ExemptRecord
    | NoticeRecord
    | FaultRecord
)


class Wait(Struct):
    tickets: list[Ticket]
    timeout: float | None = None
    main: bool = True
    frames: Stack = ()
    connecting: bool = False  # on NCCL: it waits for the peers' hosts to issue theirs, and not for completion


class Launch(Struct):
    """A kernel of NCCL's that is not known to be complete."""

    tickets: list[Ticket]
    after: list[int] = []  # the launches that it cannot start before, by their places in the list
    observed: bool = False  # torch reports it as incomplete
    running: bool = False  # all that came before it on its stream is seen to be complete
    timeout: float | None = None
    time: float = 0


BlockedOn = Literal["", "stream", "event", "device", "peers"]


class Host(Struct):
    """The main thread of a rank on NCCL, while it stands still."""

    since: float = 0
    behind: list[int] = []  # the launches that its stream waits for
    launching: list[Ticket] = []  # what it is handing to NCCL
    in_backward: bool = False
    blocked_on: BlockedOn = ""  # as its Python frames or its native stack show; empty if it may only be slow
    behind_event: list[int] = []  # the launches that the event waits for, if it is known which one it would wait for


class State(Struct):
    """What a process is doing now. It is overwritten, not appended."""

    beat: int
    operations: int  # issued so far: a state with another count than the records is out of date
    still_s: float = 0
    waits: list[Wait] = []
    time: float = 0
    launches: list[Launch] = []  # oldest first
    host: Host | None = None
    joining: int | None = None
    helpers: list[str] = []  # threads and servers that may still act
    has_flushed: bool = False  # its files, as devcheck has asked
    idle_s: float = 0  # for so long it has done next to nothing
    steps: int = 0  # of optimizers, so far
    forwards: int = 0  # of data-parallel models in training, so far
    alarm: bool = False
    busy: bool = False
    frames: Stack = ()
    innermost: Frame | None = None

    @property
    def is_suspect(self) -> bool:
        """It stands still with work on its GPU, and nothing shows yet that it waits for that."""
        if self.host is None or self.host.blocked_on or any(wait.main and not wait.connecting for wait in self.waits):
            return False
        return bool(self.launches or self.host.launching)
