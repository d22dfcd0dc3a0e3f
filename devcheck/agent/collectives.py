"""Records every collective, send and receive, from a kernel on each `c10d::*` operator.

At the dispatcher nothing slips by: aliases, DDP's C++ reducer, object and functional collectives all end here.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import decisions, failures, gpus, groups, replicas, steps, vocabulary, waits
from .groups import Group, Lane
from .journal import contained, journal, raised_by_signal_handler
from .operators import NAMES, Operator
from .patching import hide_agent_from_compiler, hide_from_compiler
from .threads import ThreadState, Ticket, blocking, process

MOST_CALLS = 10_000  # distinct ones; past that, numbering starts again


class Call(NamedTuple):
    line: bytes  # the whole record of issuing it once more
    lane: Lane
    sync: bool
    on_stream: bool  # real NCCL
    emulated: bool  # virtual NCCL


_calls: dict[tuple, Call] = {}
_libraries: list[Any] = []
_unbox = dist.ProcessGroup.unbox
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def install() -> None:
    if _libraries:
        return
    os.register_at_fork(after_in_child=_calls.clear)
    for name in NAMES:
        if hasattr(torch.ops.c10d, name):
            _intercept("c10d", name, _kernel(Operator(name)))
    _intercept("_c10d_functional", "wait_tensor", _wait_tensor)
    for part in (waits, replicas, steps, decisions):
        part.install()
    hide_agent_from_compiler()


def _intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    hide_from_compiler(kernel)
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)


def _wait_tensor(keyset: Any, tensor: torch.Tensor) -> torch.Tensor:
    redispatch = torch.ops._c10d_functional.wait_tensor.default._handle.redispatch_boxed
    return waits.wait_for(waits.tickets_of_result(tensor), None, redispatch, keyset & _BELOW, tensor)


def _kernel(operator: Operator) -> Callable[..., Any]:
    redispatch = operator.overload._handle.redispatch_boxed
    always_blocks = operator.name == "monitored_barrier"

    def kernel(keyset: Any, *args: Any) -> Any:
        issued = _issue(operator, args)
        if issued is None:
            return redispatch(keyset & _BELOW, *args)
        state, call, ticket = issued
        if always_blocks:
            return blocking(state, [ticket], None, redispatch, keyset & _BELOW, *args)
        outer = state.waiting
        if call.on_stream and ticket[1] == 0 and operator.name not in ("send", "recv"):
            state.waiting = [ticket]  # NCCL connects a group at its first collective
        try:
            if call.emulated and gpus.virtual:
                return gpus.virtual.serve_nccl(operator, args, ticket, functools.partial(redispatch, keyset & _BELOW))
            return redispatch(keyset & _BELOW, *args)
        except Exception as error:
            if raised_by_signal_handler(error):  # it ran once the operation was under way
                raise
            call.lane.count -= 1
            if state.issued:
                state.issued.pop()
            journal.write("refused", ticket=ticket)
            raise
        finally:
            state.waiting = outer

    return kernel


@contained
def _issue(operator: Operator, args: tuple) -> tuple[ThreadState, Call, Ticket] | None:
    with process.issuing, torch._C.DisableTorchFunction():
        group, tensors = groups.find(_unbox(args[operator.group_at])), operator.tensors(args)
        if group is None or (tensors and tensors[0].is_meta):  # a compiler may be tracing
            return None
        state, frame = waits.acting_thread(), sys._getframe(2)  # the kernel's
        path = vocabulary.path_of(frame, state.backward)
        subject = path.subject(frame)
        error = failures.in_flight()
        device = gpus.locate(tensors[-1]) if tensors else None
        handling = error and (type(error), failures.message(error))
        key = (group, path, subject, device, handling, operator.fingerprint(args, tensors))
        call, by_hand = _calls.get(key), operator.name == "all_reduce" and not path.in_reducer
        if call is None:
            spot = {**path.spot, **subject.fields(), "unwinding": failures.describe_in_flight()}
            call = _calls[key] = _define(group, operator.signature(args, group.members), spot, device)
            if by_hand:
                replicas.notice_collective(tensors)
        if by_hand:
            steps.mark_reduced(tensors, group)
        ticket = (call.lane.id, call.lane.count)
        call.lane.count += 1
        process.operations += 1
        journal.append(call.line)
        waits.track(state, ticket, tensors, path.in_reducer)
        if call.on_stream and call.sync:
            waits.hold_stream([ticket])
    return state, call, ticket


def _define(group: Group, signature: dict[str, Any], spot: dict[str, Any], device: str | None) -> Call:
    if len(_calls) >= MOST_CALLS:
        _calls.clear()
    has_nccl = gpus.has_nccl(group.backend)
    on_stream = has_nccl and device != "cpu" and not gpus.virtual
    if has_nccl and device != "cpu":
        signature["tag"] = 0  # NCCL has no tags
    if signature["operation"] != "barrier":
        gpus.record_collective(device)
    if signature["operation"] in ("send", "recv"):
        lane = group.lane(on_stream, signature["operation"], signature.get("peer"), signature["tag"])
    else:
        lane = group.lane(on_stream)
    if on_stream:
        process.queued_lanes.add(lane.id)
    number = len(_calls)
    journal.write("call", id=number, group=group.id, lane=lane.id, on_stream=on_stream, signature=signature, spot=spot)
    return Call(b"%d\n" % number, lane, signature["sync"], on_stream, has_nccl and bool(gpus.virtual))
