"""What several records share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Branch(NamedTuple):
    """A test or a loop that a rank has gone through to make a call."""

    depth: int  # of its frame in the stack
    line: int
    offset: int  # of the jump in the bytecode, which tells the tests on one line apart
    is_loop: bool
    jumped: bool  # which way it went


Stack = tuple[Frame, ...]  # innermost first
OpId = tuple[int, int]  # one issued operation: the id of its sequence in this process, and its position there
Drives = Literal["early-stopping", "checkpoint", "schedule"]  # what a value decides
Origin = Literal["program", "package", "torch", "native"]  # who raised an error, and so wrote its message


@dataclass(frozen=True)
class Misplaced:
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


@dataclass(frozen=True)
class Failure:
    """An exception."""

    type: str
    message: str
    frames: Stack
    traceback: str
    causes: tuple[str, ...] = ()
    misplaced: Misplaced | None = None
    origins: tuple[Origin, ...] = ()  # its own, and that of each cause

    @property
    def chain(self) -> list[tuple[str, Origin]]:
        """The text and origin of this error and of its causes, newest first."""
        texts = [f"{self.type}: {self.message}", *self.causes]
        return [(text, self.origins[at] if at < len(self.origins) else "native") for at, text in enumerate(texts)]


@dataclass(frozen=True)
class CallSite:
    """Where a call comes from, and what it is for."""

    frames: Stack = ()  # the user's
    entry: str = ""  # the library function that the user's line calls
    within: str = ""  # the framework's hook or step
    purpose: str = ""  # "step", "save", or one that a framework names
    route: int = 0  # a digest of the libraries' frames
    runs_loop: bool = False  # the user's line starts a framework's whole loop, and says little about this call
    in_forward: bool = False  # of a module or an autograd function
    branches: tuple[Branch, ...] = ()  # in `frames`, innermost first
    unwinding: Failure | None = None  # the error that the thread is handling
    module: str = ""  # whose shards it exchanges
    # A metric that it syncs.
    metric: str = ""  # the class
    name: str = ""
    state: str = ""
    labels: tuple[int, ...] = ()  # see agent/call_sites/metrics.py
    other_labels: tuple[int, ...] = ()
    # A logged value that it syncs.
    key: str = ""
    logged_at: Stack = ()
    logged_branches: tuple[Branch, ...] = ()


@dataclass(frozen=True)
class Signature:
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
