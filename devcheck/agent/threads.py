"""What each thread has issued and what it waits for. The thread writes it, and the monitor reads it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from ..protocol.collectives import FailedRecord
from ..protocol.values import OpId
from . import failures
from .writing.journal import contained, journal


class ThreadState:
    def __init__(self) -> None:
        self.waiting: Sequence[OpId] = ()  # it cannot go on before all of these complete
        self.timeout: float | None = None  # of this wait alone
        self.issued: list[OpId] | None = None  # collects the operations of the call under way
        self.options: Any = None  # the last argument of that call
        self.last_call: Any = None
        self.backward: FrameType | None = None  # the caller of the running `backward()`
        self.reducing: list[OpId] = []  # DDP's all-reduces in that `backward()`
        self.reducing_in = -1  # the graph task of the last of them
        # Real NCCL only.
        self.launching: Sequence[OpId] = ()  # the operations that it is handing to NCCL
        self.connecting: Sequence[OpId] = ()  # those of them that need the peers' hosts first
        self.batch: Any = None  # between `_start_coalescing` and `_end_coalescing`
        self.after_backward: object = None  # stands for its stream as DDP's last backward left it
        self.stream = 0  # its current CUDA stream


class ProcessState:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.threads: dict[int, ThreadState] = {}
        self.operations = 0
        self.elements = 0  # in all of its collectives, other than those of DDP's reducer
        self.steps = self.forwards = self.batches = 0  # of optimizers; of replicas, in training; from DataLoaders
        self.callbacks: dict[int, Sequence[OpId]] = {}  # of Futures, each with what it waits for
        self.issuing = threading.RLock()  # numbering an operation and recording it are one step
        self.stream_sequences: set[int] = set()  # on real NCCL, where a wait holds up a CUDA stream and not the thread


process = ProcessState()


def current() -> ThreadState:
    identity = threading.get_ident()
    state = process.threads.get(identity)
    if state is None:
        state = process.threads[identity] = ThreadState()
    return state


def blocks_host() -> bool:
    """Whether torch is set to block a thread in NCCL's `wait()`."""
    return any(os.environ.get(name) == "1" for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"))


def blocking(
    state: ThreadState,
    op_ids: Sequence[OpId],
    timeout: float | None,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `call`, which returns only when `op_ids` are complete."""
    outer = state.waiting
    state.timeout, state.waiting = timeout, op_ids
    try:
        return call(*args, **kwargs)
    except Exception as error:
        record_failure(op_ids, error)
        raise
    finally:
        state.timeout, state.waiting = None, outer


@contained
def record_failure(op_ids: Sequence[OpId], error: Exception) -> None:
    if op_ids:
        message = f"{type(error).__name__}: {failures.message(error)}"
        journal.write(FailedRecord(list(op_ids), message, time.monotonic()))
