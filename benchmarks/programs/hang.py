"""Hangs, after as many collectives as it is told. Each rank prints the time at which it enters its last one."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
data = torch.ones(1)
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1):
    dist.broadcast(data, 0)
os.write(1, f"{time.time()}\n".encode())
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
dist.barrier()
