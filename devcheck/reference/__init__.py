"""Scatter, sync and aggregation that give the single-process result. See docs/reference.md."""

from .aggregation import aggregate
from .batches import move, scatter, shard_sizes
from .collectives import SyncError, all_gather, all_reduce
from .data_parallel import DataParallel
from .joining import gather
from .metrics import compute
from .readings import Fields, PerSample
from .trees import register

__all__ = [
    "DataParallel",
    "Fields",
    "PerSample",
    "SyncError",
    "aggregate",
    "all_gather",
    "all_reduce",
    "compute",
    "gather",
    "move",
    "register",
    "scatter",
    "shard_sizes",
]
