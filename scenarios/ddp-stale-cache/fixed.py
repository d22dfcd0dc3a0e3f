"""A running total, reported twice; the last, short batch reaches rank 0 only. Run it with `torchrun`."""

import torch
import torch.distributed as dist
from torchmetrics import SumMetric

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

total = SumMetric(compute_with_cache=False)
for batch in (torch.arange(16.0), torch.tensor([100.0])):
    own = batch[rank::ranks]
    if len(own):
        total.update(own)
    value = total.compute()
dist.barrier()
print("result:", value.item())
dist.destroy_process_group()
