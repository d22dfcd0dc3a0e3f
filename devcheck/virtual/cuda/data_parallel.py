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
    return [chunk.to(device) for chunk, device in zip(chunks, devices)]


def _scatter_out(tensor: torch.Tensor, results: list[torch.Tensor], dim: int, streams: Any) -> list[torch.Tensor]:
    _check_on_gpus(results, "output")
    sizes = [result.size(dim) for result in results]
    if sum(sizes) != tensor.size(dim):
        raise RuntimeError(f"Total size for output tensors along scatter dim {dim} does not match with source size")
    return [result.copy_(chunk) for result, chunk in zip(results, tensor.split(sizes, dim))]


def _broadcast_out(tensor: torch.Tensor, results: list[torch.Tensor]) -> list[torch.Tensor]:
    _check_on_gpus(results, "output")
    if any(result.shape != tensor.shape for result in results):
        raise RuntimeError("Expected all output tensors to have same shape as the source tensor")
    return [result.copy_(tensor) for result in results]


def _gather(tensors: list[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    _check_on_gpus(tensors, "input")
    for at, tensor in enumerate(tensors):
        expected = list(tensors[0].shape)
        if tensor.dim() == len(expected):
            expected[dim] = tensor.size(dim)
            if list(tensor.shape) != expected:
                shape = list(tensor.shape)
                raise RuntimeError(f"Input tensor at index {at} has invalid shape {shape}, but expected {expected}")
    target = "cpu" if destination == machine.CPU else machine.thread.device if destination is None else destination
    return torch.cat([tensor.to(target) for tensor in tensors], dim)


def _gather_out(tensors: list[torch.Tensor], result: torch.Tensor, dim: int) -> torch.Tensor:
    whole = _gather(tensors, dim, result.get_device())
    if whole.shape != result.shape:
        raise RuntimeError(f"Expected out tensor to have shape {list(whole.shape)}, but got {list(result.shape)}")
    return result.copy_(whole)


def _check_on_gpus(tensors: list[torch.Tensor], role: str) -> None:
    for at, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(f"Expected all {role} tensors to be CUDA tensors, but tensor at index {at} is on cpu")


def install() -> None:
    native = (_broadcast, _broadcast_out, _broadcast_coalesced, _scatter, _scatter_out, _gather, _gather_out)
    vars(torch._C).update({function.__name__: function for function in native})
