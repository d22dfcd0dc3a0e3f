"""Records of a process: its start, its end, its children, and its journal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .encoding import Record
from .values import Failure, Stack


@dataclass
class ProcessRecord(Record, kind="process"):
    """The first line of each segment. A source without processes, such as a dump, gives no PID."""

    pid: int | None = None
    started: float = 0  # like every time in a record, on its node's monotonic clock
    parent: int | None = None
    identity: str = ""  # see identity.py
    program: Sequence[str] = ()
    python: str = ""
    environment: dict[str, str] = field(default_factory=dict)  # the variables in environment.py
    version: int = 1  # of the records


@dataclass
class NextRecord(Record, kind="next"):
    """The records go on in the next segment."""


@dataclass
class ResumeRecord(Record, kind="resume"):
    """What a reader needs if it has missed the segment before this one."""

    operations: int
    records: Sequence[Any]  # of any kinds


@dataclass
class VersionsRecord(Record, kind="versions", is_lasting=True):
    """The process runs torch."""

    packages: dict[str, str]


@dataclass
class LauncherRecord(Record, kind="launcher", is_lasting=True):
    """The process starts ranks, and is none itself."""


@dataclass
class RunnerRecord(Record, kind="runner", is_lasting=True):
    """The process runs tests or a notebook's cells, and must outlive a stuck job of theirs."""


@dataclass
class ChildRecord(Record, kind="child", is_lasting=True):
    """`multiprocessing` has started the process."""

    index: int | None = None  # among the children of `mp.spawn`
    parent: int | None = None  # the process that asked for it, which under `forkserver` is not the one that forked it


@dataclass
class CrashRecord(Record, kind="crash", is_lasting=True):
    """An exception has reached the top."""

    failure: Failure
    time: float


@dataclass
class ExitRecord(Record, kind="exit"):
    """Python has run its last line."""

    time: float
    # Of the `sys.exit` or `os._exit` that ended it.
    status: int | None = None
    frames: Stack = ()
    unwinding: Failure | None = None
    # As in `State`.
    steps: int = 0
    forwards: int = 0


@dataclass
class EndedRecord(Record, kind="ended"):
    """Another process is dead. A negative status is a signal."""

    pid: int | None
    time: float
    status: int | None = None
    frames: Stack = ()


@dataclass
class DeadlineRecord(Record, kind="deadline"):
    """The process waits for a child with a timeout."""

    pid: int
    seconds: float


@dataclass
class RelayedRecord(Record, kind="relayed"):
    """A child's failure has been raised in this process."""

    time: float


@dataclass
class NoticeRecord(Record, kind="notice", is_lasting=True):
    """Something that the run should say."""

    text: str


@dataclass
class FaultRecord(Record, kind="fault", is_lasting=True):
    """An error of the agent's own."""

    where: str
    traceback: str = ""


@dataclass
class KilledRecord(Record, kind="killed"):
    """The process sends SIGKILL to another."""

    pid: int


@dataclass
class SourceRecord(Record, kind="source", is_lasting=True):
    """Code of the user's that is in no file, such as a notebook's cell."""

    file: str
    name: str  # to show in the file's place
    text: str


@dataclass
class FlushingRecord(Record, kind="flushing"):
    """The process has found its open files, which takes long in a large heap, and begins to flush them."""


@dataclass
class LastStepRecord(Record, kind="last-step", is_lasting=True):
    """The process has taken the optimizer steps that `--steps` asks for."""
