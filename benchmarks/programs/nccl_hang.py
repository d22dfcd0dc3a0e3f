"""Hangs on two NCCL groups, with every host in `.item()`. Each rank prints the time at which it gets there."""

import os
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
groups, data = [dist.new_group(), dist.new_group()], torch.ones(1, device="cuda")
for group in groups:
    dist.barrier(group)
os.write(1, f"{time.time()}\n".encode())
dist.all_reduce(data, group=groups[rank == 0])
data.item()
