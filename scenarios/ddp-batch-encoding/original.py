"""A BatchEncoding under `accelerator="ddp"`, in Lightning 1.0 and 1.1."""

import os

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import BatchEncoding

# What this release needs in order to import today.
np.Inf = np.inf
DistributedDataParallel._sync_params = lambda self: None  # it broadcast buffers, and this model has none

import pytorch_lightning as pl


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 4)

    def training_step(self, batch, batch_idx):
        return self.embedding(batch["input_ids"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def collate(rows):
    return BatchEncoding({"input_ids": torch.stack(rows)})


torch.manual_seed(0)
model, loader = Encoder(), DataLoader(torch.randint(50, (840, 6)), batch_size=840, collate_fn=collate)
quiet = {"logger": False, "checkpoint_callback": False, "progress_bar_refresh_rate": 0}
pl.Trainer(gpus=int(os.environ.get("WORLD_SIZE", 2)), accelerator="ddp", max_epochs=1, **quiet).fit(model, loader)
print("result:", model.embedding.weight.norm().item())
