"""Turns a freshly imported torch into one that has GPUs."""

from __future__ import annotations

from ..agent.devices import Devices
from .cuda import cuda_api, data_parallel, nccl, storages, streams
from .tensors import autograd, legacy_types, limits, mode, places, randomness, tensor_api


def install() -> Devices:
    for part in (cuda_api, streams, randomness, legacy_types, storages, autograd, data_parallel, nccl, limits):
        part.install()
    mode.install(tensor_api.handler_for)
    return places.DEVICES._replace(serve_nccl=nccl.serve)
