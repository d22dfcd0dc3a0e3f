"""One gradient of a loss over padded sentences. Run it with `torchrun`."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))

words, is_token = torch.randn(11, 11, 4), torch.ones(11, 11).tril()  # sentence N has N tokens, and then padding
words, is_token = words.tensor_split(ranks)[rank], is_token.tensor_split(ranks)[rank]

total = (model(words).squeeze(-1).square() * is_token).sum()
loss = total / is_token.sum()
loss.backward()
print("result:", model.module.weight.grad.tolist())
dist.destroy_process_group()
