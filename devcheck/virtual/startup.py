"""Turns a freshly imported torch into one that has GPUs."""

from __future__ import annotations

from ..agent import gpus
from . import autograd, cuda_api, data_parallel, legacy_types, limits, mode, nccl, places, randomness, storages, streams


def install() -> None:
    gpus.virtual = gpus.Virtual(places.device_name, places.of, nccl.serve)
    for part in (cuda_api, streams, randomness, legacy_types, storages, autograd, data_parallel, nccl, limits, mode):
        part.install()
