"""Memory that a real GPU would still be at work on, and the program's uses of it.

Only what the program's own lines begin is followed: libraries also wait in C++, where that cannot be seen.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...agent import stacks
from ...agent.writing.journal import journal
from ...frameworks.ownership import OWN, USER
from ...protocol.races import UnwaitedRecord
from ...protocol.values import Stack
from ..machine import CPU
from . import dispatching, places, rules

MOST_PENDING, MOST_RECORDS = 256, 8
_PASSING_ON = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.overrides", "torch._ops")
_LEAVING_TORCH = ("tolist", "numpy", "__array__", "__repr__", "__format__")
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Pending(NamedTuple):
    storage: weakref.ref
    span: range  # of bytes
    may_be_read: bool  # it is only an input
    operation: str
    queue: object  # what completes in order with it: a process group, or None for copies to the host
    number: int  # its place there
    frames: Stack


pending: list[Pending] = []
_recorded: set[Stack] = set()
os.register_at_fork(after_in_child=pending.clear)


def is_users_call() -> bool:
    frame: Any = sys._getframe(1)
    while frame and (stacks.owner(frame) == OWN or stacks.module_of(frame) in _PASSING_ON):
        frame = frame.f_back
    return frame is not None and stacks.owner(frame) == USER


def _is_followed(tensor: Any) -> bool:
    return type(tensor) in places.PLAIN and tensor.layout is torch.strided and tensor.numel() > 0


def _span(tensor: Any) -> range:
    """Of one with gaps, only the first element is sure to be touched."""
    start = tensor.storage_offset() * tensor.element_size()
    is_dense = tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor)
    return range(start, start + tensor.element_size() * (tensor.numel() if is_dense else 1))


def begin(results: list[Any], inputs: list[Any], operation: str = "", queue: object = None, number: int = 0) -> None:
    frames = stacks.user_stack()
    pending[:] = [each for each in pending[-MOST_PENDING:] if each.storage() is not None]
    for tensors, may_be_read in ((results, False), (inputs, True)):
        for tensor in filter(_is_followed, tensors):
            held = weakref.ref(tensor.untyped_storage())
            pending.append(Pending(held, _span(tensor), may_be_read, operation, queue, number, frames))


def complete(queue: object, up_to: float = float("inf")) -> None:
    pending[:] = [each for each in pending if each.queue != queue or each.number > up_to]


def host_has_waited() -> None:
    """For any stream, which may not be the copy's."""
    if pending:
        complete(None)


def _use(tensor: Any, is_changed: bool) -> None:
    if not _is_followed(tensor):
        return
    storage, span = tensor.untyped_storage(), _span(tensor)
    for each in list(pending):
        overlaps = each.storage() is storage and span.start < each.span.stop and each.span.start < span.stop
        if overlaps and (is_changed or not each.may_be_read):
            if each.frames[:1] not in _recorded and len(_recorded) < MOST_RECORDS:
                _recorded.add(each.frames[:1])
                journal.write(UnwaitedRecord(each.operation, is_changed, stacks.user_stack(), each.frames))
            return


def _is_on_gpu(tensor: Any) -> bool:
    place = places.of(tensor)
    return place is not None and place.index != CPU


class _Looking(dispatching.Unnoticed):
    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator._schema.name.partition("::")[2]
        with torch._C.DisableTorchFunction():
            takes_only_shape = name.startswith(("new_", "is_")) or name.endswith("_like")
            if operator.namespace == "aten" and not takes_only_shape and not dispatching.moves_no_data(operator):
                tensors = list(rules.tensors_in([*args, *kwargs.values()]))
                may_wait = _WAITING_TAGS & set(operator.tags) or name.startswith(("_linalg", "linalg"))
                if may_wait and any(map(_is_on_gpu, tensors)):
                    host_has_waited()
                written = list(rules.tensors_in(dispatching.written_by(operator, args, kwargs)))
                for tensor in tensors:
                    _use(tensor, is_changed=any(tensor is each for each in written))
            return operator(*args, **kwargs)


def watching(handler: Callable[..., Any], function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Handle a call while something is pending."""
    name = getattr(function, "__name__", "")
    tensors = list(rules.tensors_in([*args, *kwargs.values()]))
    is_plain = all(type(each) in places.PLAIN for each in tensors)
    if not is_plain or name in ("backward", "grad") or str(getattr(function, "__module__", "")) in _PASSING_ON:
        return handler(function, args, kwargs)
    with torch._C.DisableTorchFunction():
        if name in _LEAVING_TORCH:
            if _is_on_gpu(args[0]):
                host_has_waited()
            _use(args[0], is_changed=False)
        held = {id(each.storage()) for each in pending}
        is_copying = any(each.queue is None for each in pending)
        is_near = any(id(storage) in held for tensor in tensors for storage in places.storages(tensor))
    if not is_near and not is_copying:
        return handler(function, args, kwargs)
    with _Looking():
        return handler(function, args, kwargs)


def across(target: int, non_blocking: bool, copy: Callable[[], Any]) -> Any:
    """Run a copy between the host and a GPU. One into memory that is not pinned blocks, whatever it is told."""
    if not non_blocking:
        host_has_waited()
    if target != CPU and pending:  # it is queued behind whichever copy fills its source
        with torch._C._DisableTorchDispatch():
            return copy()
    result = copy()
    if target == CPU and non_blocking and (place := places.of(result)) and place.pinned and is_users_call():
        begin([result], [])
    return result
