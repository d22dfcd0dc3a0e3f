"""The GPUs that a process runs on, as probes see them. A probe whose `install` takes an argument is given these."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Devices(NamedTuple):
    is_virtual: bool
    name_of: Callable[[Any], str | None]  # a tensor's device, or None where that is not known
    place_of: Callable[[Any], Any] = lambda tensor: None  # the call and the line that put its data there
    serve_nccl: Callable[..., Any] | None = None  # runs an operation in NCCL's place


REAL = Devices(is_virtual=False, name_of=lambda tensor: "cpu" if tensor.is_cpu else str(tensor.device))


def has_nccl(backend: str) -> bool:
    return "nccl" in backend or (backend == "undefined" and sys.modules["torch"].cuda.is_available())


def has_real_cuda(devices: Devices) -> bool:
    """Whether torch takes its CUDA paths, should there be a GPU."""
    return not devices.is_virtual and bool(sys.modules["torch"].version.cuda)
