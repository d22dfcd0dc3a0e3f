"""Scatter, sync and aggregation that give the single-process result. See docs/reference.md."""

from .aggregation import aggregate
from .batches import PerSample, gather, move, scatter, shard_sizes
from .collectives import SyncError, all_gather, all_reduce
from .data_parallel import DataParallel
from .metrics import compute
from .trees import register

__all__ = [
    "DataParallel",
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
