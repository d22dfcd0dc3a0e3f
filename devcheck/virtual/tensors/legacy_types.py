"""`torch.cuda.FloatTensor` and its kin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import wrap
from ..machine import CPU, thread
from . import places, rules, transfers

KINDS = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")


class _GpuTensorType(type):
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return cls.on_cpu(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.on_cpu) and places.index_of(instance) != CPU


def _resolve(kind: Any) -> Any:
    """The class that a string names."""
    if isinstance(kind, str) and kind.rpartition(".")[2].removesuffix("Tensor") in KINDS:
        return getattr(torch.cuda if kind.startswith("torch.cuda.") else torch, kind.rpartition(".")[2])
    return kind


def convert(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`Tensor.type`."""
    tensor, kind = args[0], _resolve(args[1] if len(args) > 1 else kwargs.get("dtype"))
    if kind is None:
        return rules.type_name(tensor)
    if isinstance(kind, torch.dtype):
        return transfers.to(function, (tensor, kind), {})
    if not hasattr(kind, "dtype") or kind is torch.Tensor:
        return transfers.move(function(*args, **kwargs), CPU, ".type")
    index = places.index_of(tensor)
    target = CPU if not isinstance(kind, _GpuTensorType) else thread.device if index == CPU else index
    return transfers.move(tensor, target, ".type", dtype=kind.dtype)


def _set_default_tensor_type(original: Callable[[Any], None], kind: Any) -> None:
    kind = _resolve(kind)
    on_gpu = isinstance(kind, _GpuTensorType)
    original(kind.on_cpu if on_gpu else kind)
    torch.set_default_device("cuda" if on_gpu else None)


def install() -> None:
    for kind in KINDS:
        on_cpu = getattr(torch, f"{kind}Tensor")
        fields = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, f"{kind}Tensor", _GpuTensorType(f"{kind}Tensor", (), fields))
    wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
