"""Hangs, and each rank prints the time at which it enters its last collective."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
os.write(1, f"{time.time()}\n".encode())
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
dist.barrier()
