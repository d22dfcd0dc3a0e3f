"""Calls that choose a device: factories, `.to()`, `.cuda()`, `.cpu()` and pinning."""

from __future__ import annotations

from typing import Any

import torch

from ..machine import CPU, thread
from . import places, randomness, rules, unwaited
from .places import CPU_DEVICE, Tensor

_ALIASING = ("as_tensor", "asarray", "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor")
_convert = torch._C.TensorBase.to  # and not `tensor.to`, which may be the user's and has run already


def create(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    source = args[0] if args and isinstance(args[0], Tensor) else kwargs.get("input", kwargs.get("out"))
    follows = isinstance(source, Tensor) and not name.endswith(("arange", "linspace", "logspace", *_BY_SIZE))
    if name.startswith("sparse_") and len(args) > 1 and isinstance(args[1], Tensor):
        source, follows = args[1], True
    if kwargs.get("device") is not None:
        index = places.parse(kwargs["device"])
    else:
        index = (places.index_of(source) if places.storages(source) else None) if follows else CPU
    if index is None:
        return function(*args, **kwargs)
    if index != CPU and name in ("tensor", "new_tensor", *_ALIASING):
        unwaited.host_has_waited()
    pinned = bool(kwargs.get("pin_memory"))
    if pinned and index != CPU:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    place = places.here(index, name if hasattr(Tensor, name) and not hasattr(torch, name) else f"torch.{name}", pinned)
    kwargs = {**kwargs, **{key: value for key, value in _ON_CPU.items() if kwargs.get(key) is not None}}
    result = randomness.call(index, function, args, kwargs) if randomness.draws(name) else function(*args, **kwargs)
    if name in _ALIASING and index != (places.index_of(source) if follows else CPU):
        copy = result.clone()
        result = copy.detach().requires_grad_() if kwargs.get("requires_grad") else copy
    return places.claim(result, place)


_ON_CPU = {"device": CPU_DEVICE, "pin_memory": False}
_BY_SIZE = ("zeros", "ones", "empty", "eye", "rand", "randn", "randint", "randperm", "full", "scalar_tensor")


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


def move(tensor: Any, index: int, how: str, copy: bool = False, non_blocking: bool = False, **conversions: Any) -> Any:
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if (source := places.index_of(tensor)) == index:
        moved = _convert(tensor, copy=copy, **conversions)
        return moved if moved is tensor else places.claim(moved, places.seen(tensor) or places.here(index, how))
    place = places.here(index, how, pinned=index == CPU and non_blocking)

    def transfer() -> Any:
        return places.put(_convert(tensor, copy=True, **conversions), place)

    return unwaited.across(index, non_blocking, transfer) if CPU in (source, index) else transfer()


def to(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    like = rest[0] if rest else kwargs.get("other", kwargs.get("tensor"))
    flags = [each for each in rest if isinstance(each, bool)]  # non_blocking, then copy
    copy = kwargs.get("copy", flags[1] if len(flags) > 1 else False)
    named = {key: value for key, value in kwargs.items() if key not in ("copy", "other")}
    rest = rest[:-1] if len(flags) > 1 else rest
    device, dtype, non_blocking, memory_format = parse_to(
        torch._C._nn._parse_to, tuple(rest or [like] * ("other" in kwargs)), named
    )
    index = places.index_of(tensor) if device is None else places.parse(device)
    if index is None or (device is None and tensor.is_meta):
        return function(*args, **kwargs)
    return move(
        tensor, index, ".to", copy, non_blocking, dtype=dtype, memory_format=memory_format or torch.preserve_format
    )


def parse_to(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": torch.device("cuda", kwargs["device"])}
    device, *others = function(*args, **kwargs)
    like = args[0] if args else kwargs.get("tensor")
    return (device_of(like) if isinstance(like, Tensor) else device, *others)


def device_of(tensor: Any) -> torch.device:
    place = places.seen(tensor)
    if place is not None:
        return place.device
    index = places.index_of(tensor)
    return tensor.device if index == CPU else torch.device("cuda", index)


def cuda(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    device = args[1] if len(args) > 1 else kwargs.get("device")
    index = thread.device if device is None else places.parse(device)
    if index is None or index == CPU:
        raise RuntimeError("Invalid device, must be cuda device")
    non_blocking = bool(args[2] if len(args) > 2 else kwargs.get("non_blocking"))
    return move(
        args[0], index, ".cuda", False, non_blocking, memory_format=kwargs.get("memory_format", torch.preserve_format)
    )


def cpu(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return move(args[0], CPU, ".cpu", **kwargs)


def type_as(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return to(torch._C.TensorBase.to, (*args, *kwargs.values()), {})


def pin_memory(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if places.index_of(tensor) != CPU:
        message = f"cannot pin '{rules.type_name(tensor)}' only dense CPU tensors can be pinned"
        raise rules.refusal(RuntimeError, message, *rules.operands(args, {}))
    return (
        tensor if is_pinned(function, args, {}) else places.put(tensor.clone(), places.here(CPU, ".pin_memory", True))
    )


def is_pinned(function: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    place = places.of(args[0])
    return place is not None and place.pinned


def make_device(function: Any, args: tuple, kwargs: dict[str, Any]) -> torch.device:
    """A bare number means the accelerator."""
    values = [*args, *kwargs.values()]
    return function("cuda", *values) if len(values) == 1 and type(values[0]) is int else function(*args, **kwargs)
