"""Where tensors are. Virtual GPUs replace `locate`."""

from __future__ import annotations

from collections.abc import Callable

import torch


def _real_device(tensor: torch.Tensor) -> str | None:
    return str(tensor.device)


locate: Callable[[torch.Tensor], str | None] = _real_device


def is_real_nccl(backend: str, device: str | None) -> bool:
    on_gpu = locate is _real_device and device is not None and device.startswith("cuda")
    return on_gpu and ("nccl" in backend or backend == "undefined")
