"""Trains six square layers of the given width, until it is ended."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
width = int(sys.argv[1])
layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.GELU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(8192, width, generator=torch.Generator().manual_seed(0))
for batch in DataLoader(data, 32, sampler=DistributedSampler(data)):
    batch = batch.cuda()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
