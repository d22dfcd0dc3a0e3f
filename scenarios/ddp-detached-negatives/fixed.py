"""One gradient of a contrastive loss, whose negatives come from all ranks. Run it with `torchrun`."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))

own = torch.arange(840).chunk(ranks)[rank]  # 840 pairs split evenly over any count of ranks up to 8
queries, keys = model(torch.randn(2, 840, 4)[:, own])

gathered = all_gather(keys)
F.cross_entropy(queries @ torch.cat(gathered).T, own).backward()
print("result:", model.module.weight.grad.tolist())
dist.destroy_process_group()
