"""Which GPUs this process touches, real or virtual."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ....protocol.devices import GpuEvent, GpuRecord
from ....protocol.values import Stack
from ... import hooks, stacks
from ...devices import Devices, has_real_cuda
from ...patching import wrap
from ...writing.journal import contained, journal

WORKING_FREES = 20  # a GPU on which this many tensors have come and gone is in use, not merely touched


class Identity(NamedTuple):
    uuid: str
    name: str
    number: int | None = None  # on the node, where no driver can be asked for it


_identities: dict[int, Identity] = {}
_recorded: set[tuple[str, int]] = set()
os.register_at_fork(after_in_child=_recorded.clear)


def works_on_several() -> bool:
    return len({index for event, index in list(_recorded) if event != "context"}) > 1


def _record(event: GpuEvent, index: int, how: str = "", frames: Stack = ()) -> None:
    if (event, index) not in _recorded:
        _recorded.add((event, index))
        if index not in _identities:
            properties = sys.modules["torch"].cuda.get_device_properties(index)
            _identities[index] = Identity(f"GPU-{getattr(properties, 'uuid', index)}", properties.name)
        uuid, name, number = _identities[index]
        journal.write(GpuRecord(event, uuid, index, name, number, how, frames))


@contained
def record_context(index: int, how: str, frame: FrameType | None = None, identity: Identity | None = None) -> None:
    if identity:
        _identities[index] = identity
    _record("context", index, how, stacks.user_stack(frame))


@contained
def record_working(index: int) -> None:
    _record("working", index)


def record_collective(device: str | None) -> None:
    if device and device.startswith("cuda:"):
        _record("collective", int(device[5:]))


@contained
def survey(how: str = "", frame: FrameType | None = None) -> None:
    """Ask the driver where this process has a context. Asking creates none."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or not journal.is_open:
        return
    for index in range(torch.cuda.device_count()):
        if ("working", index) not in _recorded and torch._C._cuda_hasPrimaryContext(index):
            if ("context", index) not in _recorded:
                record_context(index, how, frame)
            if torch.cuda.memory_stats(index).get("allocation.all.freed", 0) >= WORKING_FREES:
                record_working(index)


def install(devices: Devices) -> None:
    if not has_real_cuda(devices):  # virtual GPUs report their own use
        return
    torch = sys.modules["torch"]
    hooks.each_second.append(lambda frame: survey(frame=frame))
    hooks.monitor_stopped.append(survey)
    # A context can only be noticed afterwards, so look right after the calls that most often make one.
    calls = {"torch.load": (torch, "load"), "torch.cuda.set_device": (torch.cuda, "set_device")}
    calls.update({f".{name}": (torch.nn.Module, name) for name in ("to", "cuda")})
    for how, (owner, name) in calls.items():
        wrap(owner, name, _surveying(how))


def _surveying(how: str) -> Callable[..., Any]:
    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        survey()
        result = original(*args, **kwargs)
        survey(how)
        return result

    return around
