"""Issued is not blocked: this follows each operation to the place where a thread waits for it."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from ....protocol.values import OpId
from ... import hooks, threads
from ...compiler import hide_from_compiler
from ...patching import hide_own_frames, wrap
from ...threads import ThreadState, blocking, blocks_host, process
from ...writing.journal import contained
from . import streams, unwaited

MOST_RESULTS = 1_000

graph_task = torch._C._current_graph_task_id  # the number of the backward pass that this thread runs, or -1


class _Handles:
    """The operations behind each Work and Future.

    Held weakly, as a Work keeps its tensors alive, and with no callback, which would swallow a KeyboardInterrupt.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref, Sequence[OpId]]] = {}
        self._sweep_at = MOST_RESULTS

    def get(self, handle: Any) -> Sequence[OpId]:
        entry = self._entries.get(id(handle))
        return entry[1] if entry and entry[0]() is handle else ()

    def put(self, handle: Any, op_ids: Sequence[OpId]) -> None:
        if op_ids and handle is not None:
            self._entries[id(handle)] = (weakref.ref(handle), op_ids)
        if len(self._entries) > self._sweep_at:
            self._entries = {key: entry for key, entry in list(self._entries.items()) if entry[0]() is not None}
            self._sweep_at = MOST_RESULTS + 2 * len(self._entries)


handles = _Handles()
_callback_numbers = itertools.count()
_add_done_callback = torch._C.Future.add_done_callback
_results: dict[int, OpId] = {}  # of functional collectives, by the address of their storage


def install() -> None:
    # On the path of every collective, where `wrap` would add a call.
    for handle in (dist.Work, torch._C.Future):
        handle.wait = _waiting(handle.wait)
    wrap(dist.Work, "get_future", _derive)
    wrap(torch._C.Future, "then", _add_callback)
    wrap(torch._C.Future, "add_done_callback", _add_callback)
    # These wait, in C++, for everything that they issue.
    wrap(dist, "_broadcast_coalesced", _issue_and_wait)
    wrap(dist, "_verify_params_across_processes", _issue_and_wait)
    wrap(dist.Reducer, "_rebuild_buckets", _issue_and_wait)
    wrap(dist.Reducer, "_delay_all_reduce", _issue_and_wait)
    wrap(torch.autograd, "_engine_run_backward", _backward)
    hide_from_compiler(dist.Work.wait, _derive, _add_callback, _issue_and_wait)


def acting_thread() -> ThreadState:
    """On real GPUs, backward runs on autograd's threads: what they do counts as done by the caller of `backward()`."""
    state = process.threads.get(get_ident()) or threads.current()
    if state.backward is None and graph_task() != -1:
        callers = [other for other in list(process.threads.values()) if other.backward is not None]
        if len(callers) == 1:
            return callers[0]
    return state


def track(state: ThreadState, op_id: OpId, tensors: list[torch.Tensor], in_reducer: bool) -> None:
    if state.issued is not None:
        state.issued.append(op_id)
        if state.issued is state.waiting:  # in one of the calls that wait for all that they issue
            streams.wait([op_id])
    elif not in_reducer:
        if len(_results) > MOST_RESULTS:
            _results.clear()
        _results.update((tensor.untyped_storage().data_ptr(), op_id) for tensor in tensors if not tensor.is_sparse)
    if in_reducer:
        track_reducer(state, op_id)


def track_reducer(state: ThreadState, op_id: OpId) -> None:
    """The reducer waits in a final callback of the graph, which it queues after its last all-reduce."""
    task, queue = graph_task(), torch.autograd.Variable._execution_engine.queue_callback
    if task == -1:
        return

    def begin() -> None:
        streams.wait(state.reducing)
        if op_id[0] not in process.stream_sequences or blocks_host():
            state.waiting = state.reducing
            queue(end)

    def end() -> None:
        state.waiting = ()

    state.reducing.append(op_id)
    if task != state.reducing_in:
        state.reducing_in = task
        queue(begin)


@contained
def ids_of_result(tensor: torch.Tensor) -> Sequence[OpId]:
    with torch._C.DisableTorchFunction():
        op_id = None if tensor.is_meta else _results.pop(tensor.untyped_storage().data_ptr(), None)
    return [op_id] if op_id else []


def wait_for(
    op_ids: Sequence[OpId] | None, timeout: float | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not op_ids:
        return call(*args, **kwargs)
    if process.stream_sequences:
        streams.wait(op_ids)
    return blocking(acting_thread(), op_ids, timeout, call, *args, **kwargs)


def _issue_and_wait(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = acting_thread()
    outer = state.issued
    op_ids: list[OpId] = []
    state.issued = op_ids
    try:
        return blocking(state, op_ids, None, original, *args, **kwargs)
    finally:
        state.issued = outer


def _waiting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wait(handle: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if unwaited.pending:
                unwaited.settle()
            if not (op_ids := handles.get(handle)):
                return original(handle, *args, **kwargs)
            timeout = args[0] if args else kwargs.get("timeout")
            seconds = timeout.total_seconds() or None if isinstance(timeout, timedelta) else None
            return wait_for(op_ids, seconds, original, handle, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return wait


def _derive(original: Callable[..., Any], handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    future = original(handle, *args, **kwargs)
    handles.put(future, handles.get(handle))
    return future


def _add_callback(original: Callable[..., Any], future: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It will run on a thread of the backend's, and may issue collectives. Those of DDP's hooks are DDP's own work."""
    op_ids = handles.get(future)
    if not op_ids or graph_task() != -1:
        return _derive(original, future, *args, **kwargs)
    number = next(_callback_numbers)
    process.callbacks[number] = op_ids
    try:
        return _derive(original, future, *args, **kwargs)
    finally:
        _add_done_callback(future, lambda _: process.callbacks.pop(number, None))


def _backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = threads.current()
    if state.backward is not None or graph_task() != -1:  # re-entered by activation checkpointing
        return original(*args, **kwargs)
    for observe in hooks.backward:
        observe(args[0] if args else None)
    state.backward, state.reducing = sys._getframe(), []
    try:
        return original(*args, **kwargs)
    except Exception as error:
        threads.record_failure(state.waiting, error)
        raise
    finally:
        state.backward, state.waiting = None, ()
        if state.reducing and process.stream_sequences:
            state.after_backward = streams.record_point()
