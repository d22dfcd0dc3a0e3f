"""`ProcessGroup`'s methods, which tie each Work to its operations, and the short path of a repeated call.

A Python kernel costs as much as the collective's own launch. So once a call has been through the dispatcher, an equal
one from the same place is recorded here and handed straight to the backend, as the operator would. That happens only
while nothing else could be looking at the operator: no profiler, mode, hook or tensor subclass.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import gpus, groups, paths, steps, threads, waits
from .calls import MOST_CALLS, Batch, Call
from .journal import contained
from .patching import before, hide_from_compiler, hide_own_frames, release, wrap
from .threads import ThreadState, Ticket

PREFIXES = ("all", "_allgather", "_reduce", "reduce", "barrier", "broadcast", "gather", "scatter", "send", "recv")
# Up to this release of torch, the operators behind these do nothing but call the backend's method of the same name.
FORWARDED_UNTIL = (2, 14)
FORWARDED = ["allreduce", "broadcast", "send", "recv", "_allgather_base", "all_gather_single"]
FORWARDED += ["_reduce_scatter_base", "reduce_scatter_single"]

_native = torch._C._distributed_c10d
_dispatch_keys, _included_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_is_profiled, _registers_work = torch._C._autograd._profiler_enabled, _native._allow_inflight_collective_as_graph_input
_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView)
_USUAL_KEYS = _keys.raw_repr()
_hooked: list[bool] = []


class Repeat(NamedTuple):
    call: Call
    method: Callable[..., Any]  # the backend's
    reduces_by_hand: bool
    in_reducer: bool


def names() -> list[str]:
    return [name for name in dir(dist.ProcessGroup) if name.startswith(PREFIXES)]


def install() -> None:
    is_short = release() <= FORWARDED_UNTIL and not gpus.virtual
    for name in names():
        setattr(dist.ProcessGroup, name, _issuing(name, is_short and name in FORWARDED))
    hide_from_compiler(dist.ProcessGroup.allreduce)  # all of them share its code
    wrap(dist.ProcessGroup, "_start_coalescing", _start_batch)
    wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    for name in ("register_pre_hook", "register_post_hook"):
        before(dist.ProcessGroup, name, _notice_hook)
    for name in ("NanCheckHook", "FlightRecorderHook"):
        before(getattr(_native, name, None), "attach", _notice_hook)


def _notice_hook(*_: Any, **__: Any) -> None:
    _hooked[:] = [True]


def _issuing(name: str, is_short: bool) -> Callable[..., Any]:
    original = getattr(dist.ProcessGroup, name)

    @functools.wraps(original)
    def issue(*args: Any, **kwargs: Any) -> Any:
        state = threads.acting()
        key, repeat, tickets = (is_short and not kwargs and _repeat(state, args)) or (None, None, [])
        outer = state.issued, state.options
        try:
            if repeat:
                work = repeat.call.run(state, tickets, repeat.method, args[1:])
            else:
                state.issued, state.options = tickets, args[-1] if args else None
                work = original(*args, **kwargs)
                if key and len(tickets) == 1:
                    _remember(name, key, state.last_call, args)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            state.issued, state.options = outer
        if work is not None:
            waits.handles.put(work, tickets)
        return work

    return issue


def _tensors(args: tuple) -> Any:
    return args[1] if type(args[1]) is list else args[1:3]


@contained
def _repeat(state: ThreadState, args: tuple) -> tuple[tuple, Repeat | None, list[Ticket]] | None:
    """The key of this call. If it is a known one, it is recorded too."""
    group, last = groups.known.get(id(args[0])), args[-1]
    if group is None or len(args) < 3 or _hooked or _is_profiled() or _registers_work() or sys.exc_info()[1]:
        return None
    if _included_keys().raw_repr() != _USUAL_KEYS:
        return None
    settings = args[2:] if type(last) is int else _SETTINGS[type(last)](last) if type(last) in _SETTINGS else None
    if settings is None:
        return None
    path = paths.path_of(sys._getframe(2), state)
    key, tensors = [path, settings], _tensors(args)
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            if type(tensor) not in _PLAIN or tensor.requires_grad or tensor.is_nested:
                return None
            key += tensor.shape, tensor.dtype, tensor.get_device(), _dispatch_keys(tensor).raw_repr()
        repeat = group.repeats.get(known := tuple(key))
        if repeat is None:
            return None if path.has_subject else (known, None, [])
        if repeat.reduces_by_hand:
            steps.mark_reduced(tensors, group)
    tickets = repeat.call.issue(state)
    if repeat.in_reducer and tickets:
        waits.track_reducer(state, tickets[0])
    return known, repeat, tickets


_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SETTINGS: dict[type, Callable[[Any], tuple]] = {
    _native.AllreduceOptions: lambda options: (hash(options.reduceOp), getattr(options, "asyncOp", True)),
    _native.ReduceScatterOptions: lambda options: (hash(options.reduceOp), options.asyncOp),
    _native.BroadcastOptions: lambda options: (options.rootRank, options.asyncOp),
    _native.AllgatherOptions: lambda options: (options.asyncOp,),
}


@contained
def _remember(name: str, key: tuple, call: Call, args: tuple) -> None:
    tensors, repeats = _tensors(args), call.group.repeats
    with torch._C.DisableTorchFunction():
        backend = args[0]._get_backend(tensors[0].device)
        # A conjugate view or a sparse tensor has a dispatch key that a new dense one lacks.
        dense = _dispatch_keys(torch.empty(0, device=tensors[0].device))
        if type(args[0]) is not dist.ProcessGroup or any(_dispatch_keys(tensor) != dense for tensor in tensors):
            return
    if type(backend).__name__ in ("ProcessGroupNCCL", "ProcessGroupGloo") and hasattr(backend, name):
        if len(repeats) >= MOST_CALLS:
            repeats.clear()
        in_reducer = key[0].in_reducer
        repeats[key] = Repeat(call, getattr(backend, name), name == "allreduce" and not in_reducer, in_reducer)


def _start_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    batch = Batch()
    result = original(*args, **kwargs)
    threads.acting().batch = batch
    return result


def _end_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = threads.acting()
    batch, state.batch = state.batch or Batch(), None
    contained(batch.launch)(state)
    try:
        work = original(*args, **kwargs)
    except Exception as error:
        threads.record_failure(batch.tickets, error)
        raise
    finally:
        state.launching = state.connecting = ()
    waits.handles.put(work, batch.tickets)
    return work
