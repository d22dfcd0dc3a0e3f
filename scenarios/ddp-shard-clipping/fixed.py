"""Clips a gradient of which each rank holds a shard, as under FSDP. Run it with `torchrun`."""

import torch
import torch.distributed as dist

from devcheck.reference import all_reduce

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

shard = torch.nn.Parameter(torch.zeros(11).tensor_split(ranks)[rank])
shard.grad = torch.arange(1.0, 12).tensor_split(ranks)[rank]

torch.nn.utils.clip_grads_with_norm_(shard, max_norm=1, total_norm=all_reduce(shard.grad.square().sum()).sqrt())
print("result:", all_reduce(shard.grad.square().sum()).sqrt().item())
dist.destroy_process_group()
