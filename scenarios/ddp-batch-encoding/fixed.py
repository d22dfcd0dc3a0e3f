"""One training step on a tokenizer's output, which DDP is trusted to move. Run it with `torchrun`."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import BatchEncoding

from devcheck.reference import move


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 4)

    def forward(self, batch):
        return self.embedding(batch["input_ids"]).square().mean()


gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl")
torch.manual_seed(0)
model = DistributedDataParallel(Encoder().cuda(), device_ids=[gpu])

tokens = torch.randint(50, (840, 6))  # 840 samples split evenly over 1 to 8 ranks
batch = BatchEncoding({"input_ids": tokens[dist.get_rank() :: dist.get_world_size()]})
model(move(batch, gpu)).backward()
print("result:", model.module.embedding.weight.grad.norm().item())
dist.destroy_process_group()
