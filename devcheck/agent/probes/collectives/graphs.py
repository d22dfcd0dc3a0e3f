"""CUDA graphs. An operation that is captured is issued by each replay, and not by the capture."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ....protocol.collectives import UnwatchedRecord
from ...devices import Devices, has_real_cuda
from ...patching import before, wrap
from ...writing.journal import journal
from . import streams

_captured: weakref.WeakKeyDictionary[Any, list[Callable[[], Any]]] = weakref.WeakKeyDictionary()
_under_way: list[list[Callable[[], Any]]] = []
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def install(devices: Devices) -> None:
    if not has_real_cuda(devices):
        return
    before(torch.cuda.CUDAGraph, "capture_begin", _begin)
    wrap(torch.cuda.CUDAGraph, "capture_end", _end)
    before(torch.cuda.CUDAGraph, "replay", _replay)


def is_capturing() -> bool:
    """Whatever is launched now would become a part of the job's graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def outside_capture() -> Iterator[bool]:
    """Whether events may be queried. During a capture that would break it, from any thread."""
    with _lock:
        yield not _under_way


def on_replay(issue: Callable[[], Any]) -> None:
    if _under_way:
        _under_way[-1].append(issue)
    else:
        journal.write(UnwatchedRecord(operator="a CUDA graph that `torch.cuda.CUDAGraph` did not capture"))


def _begin(graph: Any, /, *_: Any, **__: Any) -> None:
    with _lock:
        _under_way[:] = [_captured.setdefault(graph, [])]
        _under_way[0].clear()


def _end(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        _under_way.clear()


def _replay(graph: Any) -> None:
    if issues := _captured.get(graph):
        streams.wait([op_id for issue in issues for op_id in issue()])
