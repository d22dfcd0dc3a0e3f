"""`torch.nn.DataParallel`, for any batch and any output."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from . import batches

_sizes: ContextVar[list[int] | None] = ContextVar("sizes", default=None)


class DataParallel(torch.nn.DataParallel):
    """Takes the same arguments as torch's, and splits and joins with `scatter` and `gather`."""

    def scatter(self, inputs: tuple, kwargs: dict[str, Any] | None, device_ids: Sequence[batches.Device]) -> Any:
        call: dict[str, Any] = {"args": dict(enumerate(inputs)), "kwargs": kwargs or {}}
        shards = batches.scatter(call, device_ids, self.dim)
        samples = batches.batch_size(call, self.dim)
        _sizes.set(None if samples is None else batches.shard_sizes(samples, len(device_ids)))
        return tuple(tuple(shard["args"].values()) for shard in shards), tuple(shard["kwargs"] for shard in shards)

    def gather(self, outputs: Any, output_device: batches.Device) -> Any:
        return batches.gather(outputs, output_device, self.dim, _sizes.get())
