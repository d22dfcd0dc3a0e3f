"""`ProcessGroup`'s methods, which tie each Work to its operations, and the short path of a repeated call.

A Python kernel costs as much as the collective's own launch. So once a call has been through the dispatcher, an equal
one from the same place is recorded here, and goes past the kernel. That happens only while nothing else could be
looking at the operator: no profiler, mode or tensor subclass.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ....protocol.values import OpId
from ... import groups, hooks, threads
from ...call_sites import paths
from ...compiler import hide_from_compiler
from ...devices import Devices
from ...patching import before, hide_own_frames, release, wrap
from ...threads import ThreadState
from ...writing.journal import contained
from . import bypass, unwaited, waits
from .calls import MOST_CALLS, Batch, Call
from .operators import flat

PREFIXES = ("all", "_allgather", "_reduce", "reduce", "barrier", "broadcast", "gather", "scatter", "send", "recv")
# Up to torch 2.14, the operators behind these only call the backend's method of the same name, unless a hook is set.
_IS_FORWARDED = release() <= (2, 14)
_ON_LISTS = ["allreduce", "broadcast", "reduce", "send", "recv", "allgather", "reduce_scatter", "alltoall"]
_ON_TENSORS = ["_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"]
_ON_TENSORS += ["alltoall_base", "all_to_all_single"]

_native = torch._C._distributed_c10d
_dispatch_keys, _included_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set
_is_profiled, _registers_work = torch._C._autograd._profiler_enabled, _native._allow_inflight_collective_as_graph_input


def _key_set(names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names.split())
    return functools.reduce(operator.or_, sets).raw_repr()


# A mode adds a key to the thread's. A sparse tensor, a conjugate view or a subclass has one that a dense tensor lacks.
_USUAL_KEYS = _key_set("BackendSelect ADInplaceOrView")
_DENSE_KEYS = {_key_set(f"{device} Autograd{device} Autocast{device} ADInplaceOrView") for device in ("CPU", "CUDA")}
_hooked: list[bool] = []


class Repeat(NamedTuple):
    call: Call
    method: Callable[..., Any]  # which takes the arguments after the group
    reduces_by_hand: bool
    in_reducer: bool
    is_waited_for: bool  # by its stream, from its launch on, so that a `wait()` adds nothing


def names() -> list[str]:
    return [name for name in dir(dist.ProcessGroup) if name.startswith(PREFIXES)]


def install(devices: Devices) -> None:
    for name in names():
        setattr(dist.ProcessGroup, name, _issuing(name, not devices.is_virtual and name in _ON_LISTS + _ON_TENSORS))
    hide_from_compiler(dist.ProcessGroup.allreduce)  # all of them share its code
    wrap(dist.ProcessGroup, "_start_coalescing", _start_batch)
    wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    if not _IS_FORWARDED:
        hooks.group_made.extend([bypass.prepare] * (not devices.is_virtual))
        return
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
        state = waits.acting_thread()
        key, repeat, op_ids = (is_short and not kwargs and _repeat(name, state, args)) or (None, None, [])
        try:
            if repeat:
                work = repeat.call.run(state, op_ids, repeat.method, args[1:])
                if repeat.is_waited_for:
                    return work
            else:
                outer = state.issued, state.options
                state.issued, state.options = op_ids, args[-1] if args else None
                try:
                    work = original(*args, **kwargs)
                finally:
                    state.issued, state.options = outer
                if key and len(op_ids) == 1:
                    _remember(original, name, key, state.last_call, args)
        except BaseException as error:
            hide_own_frames(error)
            raise
        if work is not None:
            waits.handles.put(work, op_ids)
            if op_ids and (call := repeat.call if repeat else state.last_call).is_followed and len(args) > 1:
                unwaited.begin(args[1], call.signature, call.call_site)
        return work

    return issue


@contained
def _repeat(name: str, state: ThreadState, args: tuple) -> tuple[tuple, Repeat | None, list[OpId]] | None:
    """The key of this call. If it is a known one, it is recorded too."""
    group = groups.known.get(id(args[0]))
    if group is None or _hooked or _is_profiled() or _registers_work() or sys.exc_info()[1]:
        return None
    parts = [paths.path_of(sys._getframe(2), state), name]
    with torch._C.DisableTorchFunction():
        if _included_keys().raw_repr() != _USUAL_KEYS or not _describe(args[1:], parts):
            return None
        repeat = group.repeats.get(key := tuple(parts))
        if repeat is None:
            return key, None, []
        if repeat.reduces_by_hand:
            for observe in hooks.all_reducing:
                observe(args[1], group)
    op_ids = repeat.call.issue(state)
    if repeat.in_reducer and op_ids:
        waits.track_reducer(state, op_ids[0])
    return key, repeat, op_ids


def _describe(values: Any, parts: list[Any]) -> bool:
    """Add all that a signature depends on. False if one of the values is not plain."""
    for value in values:
        kind = type(value)
        if kind is list:
            parts.append(len(value))
            if not _describe(value, parts):
                return False
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.requires_grad or _dispatch_keys(value).raw_repr() not in _DENSE_KEYS:
                return False
            parts += value.shape, value.dtype, value.get_device()
        elif kind in _SETTINGS:
            parts += _SETTINGS[kind](value)
        else:
            return False
    return True


# Up to torch 2.7 some of the options have no `asyncOp`.
_SETTINGS: dict[type, Callable[[Any], tuple]] = {
    int: lambda number: (number,),
    _native.AllreduceOptions: lambda options: (hash(options.reduceOp), getattr(options, "asyncOp", True)),
    _native.ReduceScatterOptions: lambda options: (hash(options.reduceOp), options.asyncOp),
    _native.ReduceOptions: lambda options: (
        hash(options.reduceOp),
        options.rootRank,
        getattr(options, "asyncOp", True),
    ),
    _native.BroadcastOptions: lambda options: (options.rootRank, options.asyncOp),
    _native.AllgatherOptions: lambda options: (options.asyncOp,),
    _native.AllToAllOptions: lambda options: (getattr(options, "asyncOp", True),),
}


@contained
def _remember(original: Callable[..., Any], name: str, key: tuple, call: Call, args: tuple) -> None:
    group, first, last = args[0], args[1], args[-1]
    # The backend's method has only the form with options, and with lists where the operator has them.
    has_form = (type(first) is list) == (name in _ON_LISTS) and (type(last) is int) == (name in ("send", "recv"))
    if type(group) is not dist.ProcessGroup or len(args) < 3 or not has_form or key[0].has_subject:
        return
    method = _backends_method(group, name, first) if _IS_FORWARDED else functools.partial(bypass.call, original, group)
    if method:
        repeats, in_reducer = call.group.repeats, key[0].in_reducer
        if len(repeats) >= MOST_CALLS:
            repeats.clear()
        is_waited_for = bool(call.route and call.sync) and not threads.blocks_host()
        repeats[key] = Repeat(call, method, name == "allreduce" and not in_reducer, in_reducer, is_waited_for)


def _backends_method(group: Any, name: str, tensors: Any) -> Callable[..., Any] | None:
    with torch._C.DisableTorchFunction():
        backend = group._get_backend(flat(tensors)[0].device)
    return getattr(backend, name, None) if type(backend).__name__ in ("ProcessGroupNCCL", "ProcessGroupGloo") else None


def _start_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    batch = Batch()
    result = original(*args, **kwargs)
    waits.acting_thread().batch = batch
    return result


def _end_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state = waits.acting_thread()
    batch, state.batch = state.batch or Batch(), None
    contained(batch.launch)(state)
    try:
        work = original(*args, **kwargs)
    except Exception as error:
        threads.record_failure(batch.op_ids, error)
        raise
    finally:
        state.launching = state.connecting = ()
    waits.handles.put(work, batch.op_ids)
    return work
