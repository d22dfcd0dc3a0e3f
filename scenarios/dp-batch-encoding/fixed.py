"""A tokenizer's output goes through DataParallel as one argument. Run it with `python`."""

import torch
from transformers import BatchEncoding

from devcheck.reference import DataParallel


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 4)

    def forward(self, batch):
        vectors = self.embedding(batch["input_ids"])
        return (vectors.sum(-1) * batch["attention_mask"]).sum(-1)


torch.manual_seed(0)
model = DataParallel(Encoder().cuda())
tokens = torch.randint(50, (5, 6))
batch = BatchEncoding({"input_ids": tokens, "attention_mask": (tokens > 5).long()})
print("result:", model(batch.to("cuda")).tolist())
