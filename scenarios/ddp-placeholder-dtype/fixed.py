"""Collects the ids of failed samples, which are all in rank 0's shard. Run it with `torchrun`."""

import torch
import torch.distributed as dist
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from devcheck.reference import compute


class FailedIds(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("ids", default=[], dist_reduce_fx="cat")

    def update(self, ids):
        self.ids.append(ids)

    def compute(self):
        return dim_zero_cat(self.ids)


dist.init_process_group("gloo")
failed = FailedIds()
if dist.get_rank() == 0:
    failed.update(torch.tensor([1, 2, 3, 4], dtype=torch.int32))
print("result:", compute(failed).tolist())
dist.destroy_process_group()
