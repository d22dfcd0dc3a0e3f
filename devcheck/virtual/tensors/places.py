"""The tag on a storage that says which device it is on. Views and `.data` share the storage, and so the tag."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...agent import stacks
from ...agent.devices import Devices
from ...frameworks.ownership import USER
from ...protocol.values import Frame
from .. import machine
from ..machine import CPU, thread

Tensor = torch.Tensor
PLAIN = (Tensor, torch.nn.Parameter)
CPU_DEVICE = torch.device("cpu")
_storage_of = torch._C.TensorBase.untyped_storage
_functorch = torch._C._functorch


class Place:
    """A device, and the line that put data there. Results inherit the place of their inputs."""

    __slots__ = ("device", "frame", "gpu", "how", "index", "pinned")

    def __init__(self, index: int, how: str = "", frame: Frame | None = None, pinned: bool = False) -> None:
        self.index, self.how, self.frame, self.pinned = index, how, frame, pinned
        self.device = CPU_DEVICE if index == CPU else _cuda_device(index)
        self.gpu = None if index == CPU else machine.gpu(index)


def _cuda_device(index: int) -> torch.device:
    with torch._C.DisableTorchFunction():
        return torch.device("cuda", index)


def unpinned(place: Place) -> Place:
    """For what is computed from data in this place."""
    return Place(CPU, place.how, place.frame) if place.pinned else place


_by_line: dict[tuple, Place] = {}


def here(index: int, how: str, pinned: bool = False) -> Place:
    """The place that the user's current line asks for."""
    frame = stacks.nearest_user(sys._getframe(1))
    key = (index, how, pinned, frame.f_code.co_filename, frame.f_lasti, frame.f_code.co_firstlineno)
    if index != CPU:
        machine.use(index, how)
    place = _by_line.get(key)
    if place is None:
        is_bootstrap = frame.f_code.co_filename.startswith("<") and stacks.owner(frame) != USER  # of a spawned process
        place = _by_line[key] = Place(index, how, None if is_bootstrap else stacks.describe(frame), pinned)
    return place


def storages(tensor: Any) -> list[Any]:
    """The storages that hold a tensor's data, which may be wrapped, sparse or not there at all."""
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        if hasattr(type(tensor), "__tensor_flatten__"):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            return [storage for each in inner if isinstance(each, Tensor) for storage in storages(each)]
        if tensor.layout is torch.sparse_coo:
            return [_storage_of(tensor._values())]
        if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
            return [_storage_of(tensor.values())]
        try:
            storage = _storage_of(tensor)
        except (RuntimeError, NotImplementedError):
            return []
        return [storage] if storage.device.type == "cpu" else []


def of(tensor: Any) -> Place | None:
    """None for a tensor that has no tag."""
    found = storages(tensor)
    return found[0].__dict__.get("_place") if found else None


def seen(tensor: Any) -> Place | None:
    """The place of a tensor that Python is using. One without a tag came from outside the mode: from NumPy or a
    DataLoader's worker, so it is on the CPU; or, where `ambient` is set, from C++, so nothing is known of it."""
    if type(tensor) in PLAIN:
        try:
            return _storage_of(tensor)._place
        except (AttributeError, RuntimeError, NotImplementedError):
            pass
    found = storages(tensor)
    if found and "_place" not in found[0].__dict__ and thread.ambient is None:
        put(tensor, Place(CPU))
    return found[0].__dict__.get("_place") if found else None


def index_of(tensor: Any) -> int:
    place = seen(tensor)
    if place is not None:
        return place.index
    return thread.ambient if thread.ambient is not None and storages(tensor) else CPU


def device_name(tensor: Any) -> str | None:
    place = of(tensor)
    return None if place is None else str(place.device)


DEVICES = Devices(is_virtual=True, name_of=device_name, place_of=of)


def put(tensor: Any, place: Place) -> Any:
    for storage in storages(tensor):
        put_storage(storage, place)
    return tensor


def put_storage(storage: Any, place: Place) -> Any:
    machine.release(storage)
    storage._place = place
    if place.gpu is not None:
        machine.allocate(place.gpu, storage)
    return storage


def claim(result: Any, place: Place) -> Any:
    """Tag what is new in an operation's result."""
    if type(result) is Tensor:
        try:
            storage = _storage_of(result)
        except (RuntimeError, NotImplementedError):
            pass
        else:
            if "_place" not in storage.__dict__ and result.is_cpu:
                storage._place = place
                if place.gpu is not None:
                    machine.allocate(place.gpu, storage)
            return result
    if isinstance(result, Tensor):
        for storage in storages(result):
            if "_place" not in storage.__dict__:
                put_storage(storage, place)
    elif isinstance(result, (tuple, list)):
        for each in result:
            if isinstance(each, (Tensor, tuple, list)):
                claim(each, place)
    elif type(result) is dict:
        claim(list(result.values()), place)
    return result


def parse(device: Any) -> int | None:
    """The index for a device argument, `CPU`, or None for one that is not virtual, such as `meta`."""
    if isinstance(device, int):
        if device < 0:
            raise RuntimeError("Device index must not be negative")
        return device
    device = device if isinstance(device, torch.device) else torch.device(device)
    if device.type == "cuda":
        return thread.device if device.index is None else device.index
    return CPU if device.type == "cpu" else None
