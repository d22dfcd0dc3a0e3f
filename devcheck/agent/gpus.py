"""Which GPUs this process touches, real or virtual."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from . import stacks
from .journal import contained, journal
from .patching import wrap

WORKING_FREES = 20  # a GPU on which this many tensors have come and gone is in use, not merely touched


class Virtual(NamedTuple):
    device_name: Callable[[Any], str | None]  # None for a tensor that C++ has made
    place_of: Callable[[Any], Any]
    serve_nccl: Callable[..., Any]


virtual: Virtual | None = None
_recorded: set[tuple[str, int]] = set()
os.register_at_fork(after_in_child=_recorded.clear)


def locate(tensor: Any) -> str | None:
    return virtual.device_name(tensor) if virtual else "cpu" if tensor.is_cpu else str(tensor.device)


def has_nccl(backend: str) -> bool:
    return "nccl" in backend or (backend == "undefined" and sys.modules["torch"].cuda.is_available())


def works_on_several() -> bool:
    return len({index for event, index in list(_recorded) if event != "context"}) > 1


def _record(event: str, index: int, **fields: Any) -> None:
    if (event, index) not in _recorded:
        _recorded.add((event, index))
        properties = sys.modules["torch"].cuda.get_device_properties(index)
        number = properties.pci_bus_id if virtual else None
        identity = f"GPU-{getattr(properties, 'uuid', index)}"
        journal.write("gpu", event=event, uuid=identity, index=index, name=properties.name, number=number, **fields)


@contained
def record_context(index: int, how: str, frame: FrameType | None = None) -> None:
    _record("context", index, how=how, frames=stacks.user_stack(frame))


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


def install(torch: Any) -> None:
    """A real context can only be noticed afterwards, so look right after the calls that most often make one."""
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
