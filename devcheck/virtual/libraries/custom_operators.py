"""An operator from `torch.library` runs its CUDA kernel on virtual GPUs, if that kernel is written in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import named_arguments, wrap
from ..machine import CPU, thread
from ..tensors import mode, places, rules

_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd

_kernels: dict[str, dict[str, Callable[..., Any]]] = {}  # by operator and device


def _register(original: Callable[..., Any], library: Any, /, *args: Any, **kwargs: Any) -> Any:
    """To the dispatcher every tensor is on the CPU, so one kernel there chooses between the two."""
    given = named_arguments(original, (library, *args), kwargs)
    key, name = given.get("dispatch_key") or library.dispatch_key, given["op_name"]
    is_plain = not given.get("with_keyset") and given["fn"] is not torch.library.fallthrough_kernel
    if key not in ("CPU", "CUDA", _COMPOSITE.name) or library.ns in ("aten", "c10d") or not is_plain:
        return original(library, *args, **kwargs)
    kernel = functools.partial(_run_seeing_gpus, given["fn"])
    if key == _COMPOSITE.name:
        return original(**{**given, "fn": kernel})
    name = (name if isinstance(name, str) else name.name()).rpartition("::")[2]
    qualified = f"{library.ns}::{name}"
    if not _is_registered(qualified, "CPU"):
        _kernels[qualified] = {}
        original(library, name, functools.partial(_choose, qualified, _kernels[qualified]), "CPU")
    elif qualified not in _kernels:  # its CPU kernel is native, and serves the GPUs too
        return original(library, *args, **kwargs)
    _kernels[qualified][key] = kernel
    return None


def _gpu_of(args: tuple, kwargs: dict[str, Any]) -> int:
    with torch._C.DisableTorchFunction():
        return max((each.place.index for each in rules.operands(args, kwargs, places.of)), default=thread.computing_on)


def _run_seeing_gpus(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The mode is off when the call comes from beneath another, or from a CUDA graph."""
    if (index := _gpu_of(args, kwargs)) == CPU:
        return kernel(*args, **kwargs)
    with torch._C._EnableTorchFunction(), mode.reaching_python(index):
        return kernel(*args, **kwargs)


def _is_registered(qualified: str, key: Any) -> bool:
    try:
        return torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)
    except RuntimeError:  # it is not defined yet
        return False


def _choose(qualified: str, kernels: dict[str, Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
    key = "CPU" if _gpu_of(args, kwargs) == CPU else "CUDA"
    if key not in kernels and _is_registered(qualified, _COMPOSITE):
        name, _, overload = qualified.partition(".")
        packet = functools.reduce(getattr, name.split("::"), torch.ops)
        return getattr(packet, overload or "default")._op_dk(_COMPOSITE, *args, **kwargs)
    if key == "CPU" and key not in kernels:
        raise NotImplementedError(f"Could not run '{qualified}' with arguments from the 'CPU' backend.")
    return kernels.get(key, kernels.get("CPU"))(*args, **kwargs)  # type: ignore[misc]


def install() -> None:
    wrap(torch.library.Library, "impl", _register)
