"""Gets small values off a GPU without making the job wait: the monitor records them once they have arrived."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from ... import hooks
from ...writing.journal import contained
from ..collectives import graphs

LAST_WAIT_S = 0.2

_queue: collections.deque[Any] = collections.deque()  # the events of copies, and the actions that come after them
_inherited: list[Any] = []


def install() -> None:
    hooks.tick.append(collect)
    hooks.monitor_stopped.append(_collect_last)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the host. Read it only in an action that is given to `then` afterwards."""
    if not tensor.is_cuda:
        return tensor.cpu()
    host, event = tensor.to("cpu", non_blocking=True), torch._C._CudaEventBase()
    event.record(torch.cuda.current_stream(tensor.device))
    _queue.append(event)
    return host


def then(action: Callable[[], None]) -> None:
    if _queue:
        _queue.append(action)
    else:
        action()


@contained
def collect() -> None:
    with graphs.outside_capture() as may_query:
        while may_query and _queue:
            if callable(step := _queue[0]):
                step()
            else:
                torch._C._cuda_setDevice(step.device.index)  # or asking would make a context on this thread's GPU 0
                if not step.query():
                    return
            _queue.popleft()


def _collect_last() -> None:
    """At exit. A GPU that is stuck must not hold the process up."""
    deadline = time.monotonic() + LAST_WAIT_S
    collect()
    while _queue and time.monotonic() < deadline:
        time.sleep(0.005)
        collect()


def _set_aside() -> None:
    """A forked child must not call CUDA, even to free an event."""
    _inherited.extend(_queue)
    _queue.clear()


os.register_at_fork(after_in_child=_set_aside)
