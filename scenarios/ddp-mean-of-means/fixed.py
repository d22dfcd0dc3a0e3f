"""The mean validation loss, over shards of unequal size. Run it with `torchrun`."""

import torch
import torch.distributed as dist

from devcheck.reference import aggregate

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

losses = torch.arange(11.0).square()  # 11 samples split evenly over no count of ranks from 2 to 8
own = losses.tensor_split(ranks)[rank]

mean = aggregate([own.mean()], [len(own)], across_ranks=True)
print("result:", mean.item())
dist.destroy_process_group()
