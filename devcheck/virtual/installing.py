"""Turns a freshly imported torch into one that has GPUs."""

from __future__ import annotations

from ..agent.devices import Devices
from .cuda import completion, cuda_api, data_parallel, graphs, messages, nccl, splits, storages, streams
from .libraries import custom_operators, deepspeed, triton
from .tensors import autograd, legacy_types, limits, mode, places, randomness, tensor_api

_TORCH = cuda_api, streams, graphs, randomness, legacy_types, storages, autograd, data_parallel, limits
_NCCL = nccl, messages, splits, completion
_LIBRARIES = custom_operators, deepspeed, triton


def install() -> Devices:
    for part in (*_TORCH, *_NCCL, *_LIBRARIES):
        part.install()
    mode.install(tensor_api.handler_for, limits.check_missing_kernel)
    return places.DEVICES._replace(serve_nccl=nccl.serve)
