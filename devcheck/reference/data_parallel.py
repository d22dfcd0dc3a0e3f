"""`torch.nn.DataParallel`, for any batch and any output."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch

from . import batches, joining

# What `scatter` learned, for the `gather` of the same call. Threads may share the module.
_split: ContextVar[batches.Split | None] = ContextVar("split", default=None)


class DataParallel(torch.nn.DataParallel):
    """Takes the same arguments as torch's, and splits and joins with `scatter` and `gather`."""

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        token = _split.set(None)
        try:
            return super().forward(*inputs, **kwargs)
        finally:
            _split.reset(token)  # or it would keep the batch alive

    def scatter(self, inputs: tuple, kwargs: dict[str, Any] | None, device_ids: Sequence[batches.Device]) -> Any:
        split = batches.split({"args": dict(enumerate(inputs)), "kwargs": kwargs or {}}, device_ids, self.dim)
        _split.set(split._replace(shards=[]))
        shards = split.shards
        return tuple(tuple(shard["args"].values()) for shard in shards), tuple(shard["kwargs"] for shard in shards)

    def gather(self, outputs: Any, output_device: batches.Device) -> Any:
        _, sizes, per_sample = _split.get() or (None, None, [])
        return joining.join(outputs, output_device, self.dim, sizes, per_sample)
