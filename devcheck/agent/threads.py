"""What each thread has issued and what it waits for. The thread writes it, and the monitor reads it."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import failures
from .journal import contained, journal

Ticket = tuple[int, int]  # one issued operation: its lane, and its position there
MOST_QUEUED = 64


class ThreadState:
    def __init__(self) -> None:
        self.waiting: Sequence[Ticket] = ()  # it cannot go on before all of these complete
        self.timeout: float | None = None  # of this wait alone
        self.issued: list[Ticket] | None = None  # collects the operations of the call under way
        self.options: Any = None  # the last argument of that call
        self.backward: FrameType | None = None  # the caller of the running `backward()`
        self.reducing: list[Ticket] = []  # DDP's all-reduces in that `backward()`


class ProcessState:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads: dict[int, ThreadState] = {}
        self.operations = 0
        self.issuing = threading.RLock()  # numbering an operation and recording it are one step
        # Real NCCL only: waiting for an operation holds up a CUDA stream, and the thread goes on.
        self.queued: deque[Ticket] = deque(maxlen=MOST_QUEUED)
        self.queued_lanes: set[int] = set()
        self.streams: set[int] = set()


process = ProcessState()


def current() -> ThreadState:
    identity = threading.get_ident()
    state = process.threads.get(identity)
    if state is None:
        state = process.threads[identity] = ThreadState()
    return state


def blocking(
    state: ThreadState,
    tickets: Sequence[Ticket],
    timeout: float | None,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `call`, which returns only when `tickets` are complete."""
    outer = state.waiting
    state.timeout, state.waiting = timeout, tickets
    try:
        return call(*args, **kwargs)
    except Exception as error:
        record_failure(tickets, error)
        raise
    finally:
        state.timeout, state.waiting = None, outer


@contained
def record_failure(tickets: Sequence[Ticket], error: Exception) -> None:
    if tickets:
        message = f"{type(error).__name__}: {failures.message(error)}"
        journal.write("failed", tickets=list(tickets), message=message, time=time.monotonic())
