"""The native copies beneath `torch.nn.parallel.comm`, on which torch's own DataParallel runs."""

from __future__ import annotations

from typing import Any

import torch

from .. import machine


def _broadcast(tensor: torch.Tensor, devices: list[int]) -> list[torch.Tensor]:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(tensors: list[torch.Tensor], devices: list[int], buffer_size: int) -> list[list[torch.Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(tensor: torch.Tensor, devices: list[int], sizes: Any, dim: int, streams: Any) -> list[torch.Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [chunk.to(device).contiguous() for chunk, device in zip(chunks, devices)]


def _gather(tensors: list[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    for at, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(f"Expected all input tensors to be CUDA tensors, but tensor at index {at} is on cpu")
    target = "cpu" if destination == machine.CPU else machine.thread.device if destination is None else destination
    return torch.cat([tensor.to(target) for tensor in tensors], dim)


def install() -> None:
    vars(torch._C).update(
        _broadcast=_broadcast, _broadcast_coalesced=_broadcast_coalesced, _scatter=_scatter, _gather=_gather
    )
