"""A tensor that is changed while the program's own asynchronous all-reduce may still be at work on it.

torch counts a tensor's changes in place. The count is read after the call, and again just before the first thing that
could tell the program of its completion. Reads leave no trace, so only virtual GPUs find those.
"""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....protocol.races import UnwaitedRecord
from ....protocol.values import CallSite, Signature
from ... import patching
from ...devices import Devices
from ...patching import before
from ...writing.journal import contained, journal

MOST_RECORDS = 8
# Besides these, `wait()` and every other collective call `settle`.
_ASKING = ("is_completed", "is_success", "synchronize", "block_current_stream", "get_future", "get_future_result")

# The latest one. Its Work holds the tensor too, and a weak reference to one that only C++ holds is not safe to use.
pending: list[tuple[torch.Tensor, int, Signature, CallSite]] = []
_recorded: set[CallSite] = set()
_inherited: list[Any] = []


def install(devices: Devices) -> None:
    if devices.is_virtual:
        return
    os.register_at_fork(after_in_child=_set_aside)
    for name in _ASKING:
        before(dist.Work, name, _asking)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"):
        before(torch._C, name, _asking)
    register_optimizer_step_pre_hook(_asking)


def _set_aside() -> None:
    """A forked child must not call CUDA, even to free a tensor."""
    _inherited.extend(pending)
    pending.clear()


def can_follow(signature: Signature, call_site: CallSite, on_stream: bool, device: str | None) -> bool:
    """gloo itself changes the tensor in place to average it, or to copy it back to a GPU."""
    is_own = signature.operation == call_site.entry == "all_reduce" and not signature.sync
    return is_own and (on_stream or (device == "cpu" and signature.reduction == "SUM"))


@contained
def begin(tensors: Any, signature: Signature, call_site: CallSite) -> None:
    with torch._C.DisableTorchFunction():
        if type(tensors) is list and type(tensors[0]) is torch.Tensor and not tensors[0].is_inference():
            pending[:] = [(tensors[0], tensors[0]._version, signature, call_site)]


def _asking(*_: Any, **__: Any) -> None:
    if not patching.is_traced() and pending:
        settle()


@contained
def settle() -> None:
    latest, pending[:] = pending[:], []
    with torch._C.DisableTorchFunction():
        for tensor, version, signature, call_site in latest:
            is_changed = tensor._version != version and _is_whole(tensor, signature)
            if is_changed and call_site not in _recorded and len(_recorded) < MOST_RECORDS:
                _recorded.add(call_site)
                journal.write(UnwaitedRecord(signature.operation, True, (), call_site.frames))


def _is_whole(tensor: torch.Tensor, signature: Signature) -> bool:
    """The count is shared with the other parts of a buffer, and also goes up when only the shape is changed."""
    is_as_given = tensor.layout is torch.strided and tensor.shape == signature.shape and tensor.is_contiguous()
    return is_as_given and tensor.nbytes == tensor.untyped_storage().nbytes()
