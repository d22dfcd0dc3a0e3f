"""NCCL's sends and receives: the first in each direction of a pair connects it, and later small sends are buffered."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from ...agent import hooks, threads
from ...agent.patching import wrap
from ...agent.probes.collectives.operators import Operator
from ...protocol.values import OpId
from . import layouts

BUFFERED_BYTES = 1 << 20  # a send up to this size returns before it is received
BUFFERED_SENDS = 256

_connected: dict[int, set[tuple[str, int]]] = collections.defaultdict(set)  # by id() of the group
_in_flight: collections.deque[tuple[Any, OpId]] = collections.deque()


class _Batch(threading.local):
    connecting: list[tuple[Any, OpId]] | None = None  # inside `batch_isend_irecv`, which starts all of them together


_batch = _Batch()


def serve(operator: Operator, args: tuple, op_id: OpId, run: Callable[..., Any]) -> Any:
    tensor, boxed_group, peer = layouts.as_in_memory(args[0][0]), args[1], args[2]
    connected, others = _connected[id(dist.ProcessGroup.unbox(boxed_group))], (boxed_group, peer, 0)  # it has no tags
    if (operator.name, peer) not in connected:
        first = dist.Work.unbox(run([tensor], *others)), op_id
        if _batch.connecting is None:
            _finish(*first)  # even `isend` holds up the host
        else:
            _batch.connecting.append(first)
        connected.add((operator.name, peer))
    elif operator.name == "send" and tensor.numel() * tensor.element_size() <= BUFFERED_BYTES:
        flush(keep=BUFFERED_SENDS)
        _in_flight.append((dist.Work.unbox(run([tensor.clone()], *others)), op_id))
    else:
        return run([tensor], *others)
    done: Any = torch.futures.Future()
    done.set_result(args[0])
    return layouts.finished_by(done)


def _finish(work: Any, op_id: OpId) -> None:
    threads.blocking(threads.current(), [op_id], None, work.wait)


def flush(keep: int = 0) -> None:
    while len(_in_flight) > keep:
        _finish(*_in_flight.popleft())


def batch() -> object:
    """What stands for the `batch_isend_irecv` that this thread is in, if any."""
    return _batch.connecting


def forget(group: Any) -> None:
    _connected.pop(id(group), None)


def _run_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    connecting: list[tuple[Any, OpId]] = []
    _batch.connecting = connecting
    try:
        works = original(*args, **kwargs)
    finally:
        _batch.connecting = None
    for first in connecting:
        _finish(*first)
    return works


def install() -> None:
    wrap(c10d, "batch_isend_irecv", _run_batch)
    dist.batch_isend_irecv = c10d.batch_isend_irecv
    os.register_at_fork(after_in_child=_in_flight.clear)
    hooks.exiting.append(flush)
