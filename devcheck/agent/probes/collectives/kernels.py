"""Records every collective, send and receive, from a kernel on each `c10d::*` operator.

At the dispatcher nothing slips by: aliases, DDP's C++ reducer, object and functional collectives all end here.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ....protocol.collectives import UnwatchedRecord
from ....protocol.values import CallSite, OpId
from ... import failures, groups, hooks
from ...call_sites import paths
from ...compiler import hide_from_compiler
from ...devices import Devices
from ...patching import after_import, before
from ...threads import ThreadState, blocking
from ...writing.journal import contained, journal
from . import waits
from .calls import MOST_CALLS, Call
from .operators import NAMES, WITHOUT_PEERS, Operator

_calls: dict[tuple, Call] = {}
_call_sites: dict[tuple, CallSite] = {}
_libraries: list[Any] = []
_unbox = dist.ProcessGroup.unbox
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def install(devices: Devices) -> None:
    os.register_at_fork(after_in_child=_calls.clear)
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d" and name not in WITHOUT_PEERS:
            _intercept(namespace, name, _kernel(Operator(name), devices) if name in NAMES else _unknown(name))
    _intercept("_c10d_functional", "wait_tensor", _wait_tensor)
    after_import("torch.distributed._symmetric_memory", _watch_symmetric_memory)


def _intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    hide_from_compiler(kernel)
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)


def _wait_tensor(keyset: Any, tensor: torch.Tensor) -> torch.Tensor:
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    return waits.wait_for(waits.ids_of_result(tensor), None, redispatch, keyset & _BELOW, tensor)


def _unknown(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    redispatch = getattr(getattr(torch.ops.c10d, packet), overload or "default")._handle.redispatch_boxed

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        _report_unwatched(f"the operator `c10d::{name}`")
        return redispatch(keyset & _BELOW, *args, **kwargs)

    return kernel


def _watch_symmetric_memory(module: Any) -> None:
    """Its kernels reach other GPUs directly, with no process group."""
    for name in ("rendezvous", "get_symm_mem_workspace"):
        before(module, name, lambda *_, **__: _report_unwatched("symmetric memory"))


@functools.cache
def _report_unwatched(operator: str) -> None:
    journal.write(UnwatchedRecord(operator=operator))


def _kernel(operator: Operator, devices: Devices) -> Callable[..., Any]:
    redispatch = operator.overload._handle.redispatch_boxed
    always_blocks = operator.name == "monitored_barrier"

    def kernel(keyset: Any, *args: Any) -> Any:
        issued = _issue(operator, args, devices)
        if issued is None:
            return redispatch(keyset & _BELOW, *args)
        state, call, op_ids = issued
        if always_blocks:
            return blocking(state, op_ids, None, redispatch, keyset & _BELOW, *args)
        if call.serve:
            serving = (operator, args, op_ids[0], functools.partial(redispatch, keyset & _BELOW))
            return call.run(state, op_ids, call.serve, serving)
        return call.run(state, op_ids, redispatch, (keyset & _BELOW, *args))

    return kernel


@contained
def _issue(operator: Operator, args: tuple, devices: Devices) -> tuple[ThreadState, Call, list[OpId]] | None:
    with torch._C.DisableTorchFunction():
        group, tensors = groups.find(_unbox(args[operator.group_at])), operator.tensors(args)
        if group is None or (tensors and tensors[0].is_meta):  # a compiler may be tracing
            return None
        state, frame = waits.acting_thread(), sys._getframe(2)  # the kernel's
        path = paths.path_of(frame, state)
        subject = path.subject(frame)
        error = failures.in_flight()
        device = devices.name_of(tensors[-1]) if tensors else None
        handling = error and (type(error), failures.message(error))
        place = (path, subject, handling)
        key = (group, place, device, operator.fingerprint(args, tensors, path.in_reducer))
        call, by_hand = _calls.get(key), operator.name == "all_reduce" and not path.in_reducer
        if call is None:
            if len(_calls) >= MOST_CALLS:
                _calls.clear()
                _call_sites.clear()
            if place not in _call_sites:
                _call_sites[place] = path.describe(subject, failures.describe_in_flight())
            call = _calls[key] = Call(
                group, operator.signature(args, group.members), _call_sites[place], device, devices
            )
        for observe in hooks.all_reducing if by_hand else ():
            observe(tensors, group)
        state.last_call, op_ids = call, call.issue(state)
        if op_ids:
            waits.track(state, op_ids[0], tensors, path.in_reducer)
    return state, call, op_ids
