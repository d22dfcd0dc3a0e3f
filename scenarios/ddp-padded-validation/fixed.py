"""The mean validation loss of 11 samples, which no count of ranks from 2 to 8 divides. Run it with `torchrun`."""

import torch
import torch.distributed as dist

from devcheck.reference import aggregate

dist.init_process_group("gloo")

losses = torch.arange(11.0).square()
own = losses[dist.get_rank() :: dist.get_world_size()]

print("result:", aggregate([own.mean()], [len(own)], across_ranks=True).item())
dist.destroy_process_group()
