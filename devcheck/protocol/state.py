"""What a process is doing now. It is overwritten in a file of its own, so waits cost the journal nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .values import Frame, OpId, Stack

BlockedOn = Literal["", "stream", "event", "device", "peers"]


@dataclass
class Wait:
    """A thread that cannot go on before these operations complete."""

    op_ids: Sequence[OpId]
    timeout: float | None = None
    main: bool = True
    frames: Stack = ()
    connecting: bool = False  # on NCCL: it waits for the peers' hosts to issue theirs, and not for completion


@dataclass
class Launch:
    """A kernel of NCCL's that is not known to be complete."""

    op_ids: Sequence[OpId]
    after: Sequence[int] = ()  # the launches that it cannot start before, by their places in the list
    observed: bool = False  # torch reports it as incomplete
    running: bool = False  # all that came before it on its stream is seen to be complete
    timeout: float | None = None
    time: float = 0


@dataclass
class Host:
    """The main thread of a rank on NCCL, while it stands still."""

    since: float = 0
    behind: Sequence[int] = ()  # the launches that its stream waits for
    launching: Sequence[OpId] = ()  # what it is handing to NCCL
    in_backward: bool = False
    blocked_on: BlockedOn = ""  # as its Python frames or its native stack show; empty if it may only be slow
    behind_event: Sequence[int] = ()  # the launches that an event waits for, where it is known which event that is


@dataclass
class State:
    """One look of the monitor's at its process."""

    beat: int  # the number of that look
    operations: int  # issued so far: a state with another count than the records is out of date
    time: float = 0
    still_s: float = 0  # for so long it has issued nothing, and waited for the same
    idle_s: float = 0  # for so long it has done next to nothing
    busy: bool = False  # the backend's threads use the CPU
    waits: Sequence[Wait] = ()
    launches: Sequence[Launch] = ()  # oldest first
    host: Host | None = None
    joining: int | None = None  # the child that the main thread waits for
    helpers: Sequence[str] = ()  # threads and servers that may still act
    alarm: bool = False
    has_flushed: bool = False  # its files, as devcheck has asked
    steps: int = 0  # of optimizers, so far
    forwards: int = 0  # of data-parallel models in training, so far
    frames: Stack = ()  # the main thread's, of the user's code
    innermost: Frame | None = None  # of any code

    @property
    def is_suspect(self) -> bool:
        """It stands still with work on its GPU, and nothing shows yet that it waits for that."""
        if self.host is None or self.host.blocked_on or any(wait.main and not wait.connecting for wait in self.waits):
            return False
        return bool(self.launches or self.host.launching)
