"""The virtual node: its GPUs, which of them this process sees and uses, and their memory."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import uuid
import weakref
from typing import Any

from ..agent.probes.devices import gpus
from ..protocol import environment
from ..protocol.visibility import select_visible

NAME = "devcheck virtual GPU"
TOTAL_BYTES = 80 << 30
CPU = -1

_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class _Thread(threading.local):
    device = 0  # as in CUDA, each thread starts on the first
    ambient: int | None = None  # the device of tensors that C++ has made, where those can reach Python
    computing_on = CPU  # the device of the latest operation
    handing_over = False  # a call is on its way to a tensor subclass
    entered: tuple[Any, ...] = ()  # the functions whose own code is running with the GPUs visible


thread = _Thread()


class Allocation(weakref.ref):
    __slots__ = ("gpu", "size")
    gpu: Gpu
    size: int


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number  # on the node; `cuda:N` counts the visible ones
        self.identity = gpus.Identity(f"GPU-{uuid_of(number)}", NAME, number)
        self.has_context = self.is_working = False
        self.allocated = self.peak = self.frees = 0


_visible: list[Gpu] | None = None
_forked = False
_live: dict[int, Allocation] = {}
_dead: list[Allocation] = []
_note_death = _dead.append  # a callback written in Python could swallow a KeyboardInterrupt


def uuid_of(number: int) -> uuid.UUID:
    node = os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", "0"))
    return uuid.uuid5(uuid.NAMESPACE_DNS, f"{number}.{node}.{os.uname().nodename}")


def visible() -> list[Gpu]:
    """As with the driver, `CUDA_VISIBLE_DEVICES` may change until CUDA is first used."""
    if _visible is not None:
        return _visible
    numbers = list(range(int(os.environ[environment.VIRTUAL_GPUS])))
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        identities = {number: f"GPU-{uuid_of(number)}" for number in numbers}
        numbers = select_visible(os.environ["CUDA_VISIBLE_DEVICES"], identities)
    return [Gpu(number) for number in numbers]


def initialise() -> None:
    global _visible
    _visible = visible()
    if not _visible:
        _visible = None
        raise RuntimeError("No CUDA GPUs are available")


def is_in_bad_fork() -> bool:
    return _forked


def _after_fork() -> None:
    global _forked
    _forked = _visible is not None


def forget_fork() -> None:
    """As if this process had yet to use any GPU."""
    global _forked
    _forked = False
    for each in _visible or ():
        each.has_context = each.is_working = False


os.register_at_fork(after_in_child=_after_fork)


def gpu(index: int) -> Gpu:
    sys.modules["torch"].cuda._lazy_init()
    return _gpu_for_native_code(index)


def _gpu_for_native_code(index: int) -> Gpu:
    """C++ sets up CUDA without telling `torch.cuda`, whose `is_initialized()` stays false."""
    if _visible is None:
        initialise()
    if not 0 <= index < len(visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return visible()[index]


def use(index: int, how: str, natively: bool = False) -> Gpu:
    """Whatever first needs a GPU creates a context there, which holds memory until the process ends."""
    chosen = _gpu_for_native_code(index) if natively else gpu(index)
    if not chosen.has_context:
        chosen.has_context = True
        gpus.record_context(index, how, identity=chosen.identity)
    return chosen


def set_working(index: int) -> None:
    chosen = gpu(index)
    if not chosen.is_working:
        chosen.is_working = True
        gpus.record_working(index)


def allocate(owner: Gpu, storage: Any) -> None:
    if _dead:
        collect()
    _hide_from_collector(storage)  # in older releases of torch, it may wipe the tag of a storage that C++ still holds
    allocation = Allocation(storage, _note_death)
    allocation.gpu, allocation.size = owner, storage.nbytes()
    _live[id(allocation)] = storage._allocation = allocation
    owner.allocated += allocation.size
    if owner.allocated > owner.peak:
        owner.peak = owner.allocated


def release(storage: Any) -> None:
    allocation = storage.__dict__.pop("_allocation", None)
    if allocation is not None:
        _dead.append(allocation)


def collect() -> None:
    try:
        while True:
            allocation = _live.pop(id(_dead.pop()), None)
            if allocation is not None:
                allocation.gpu.allocated -= allocation.size
                allocation.gpu.frees += 1
    except IndexError:  # asking first would race with other threads
        pass
