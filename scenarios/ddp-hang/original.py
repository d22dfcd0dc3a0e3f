"""`MAP.compute()` on rank 0 only, in Lightning 1.5. It is a usage error, which no release fixes."""

import importlib.machinery
import os
import sys
import types

import numpy as np
import torch
from torch.utils.data import DataLoader


# What these releases need in order to import today: the box helper of torchvision, which has no build for every torch.
def box_convert(boxes, in_fmt, out_fmt):
    return boxes if in_fmt == out_fmt else torch.cat([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1)


ops = types.ModuleType("torchvision.ops")
vars(ops).update(box_convert=box_convert)
vision = types.ModuleType("torchvision")
vars(vision).update(ops=ops, __version__="0.11.0", __spec__=importlib.machinery.ModuleSpec("torchvision", None))
sys.modules.update({"torchvision": vision, "torchvision.ops": ops})
np.Inf = np.inf

import pytorch_lightning as pl
from torchmetrics import MAP


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.val_map = MAP()

    def training_step(self, batch, batch_idx):
        return self.net(batch).sum()

    def validation_step(self, batch, batch_idx):
        truth = {"boxes": torch.tensor([[0.0, 0.0, 10.0, 10.0]]), "labels": torch.tensor([0])}
        self.val_map.update([{**truth, "scores": torch.tensor([0.9])}], [truth])

    def validation_epoch_end(self, outputs):
        if self.trainer.is_global_zero:
            print("result:", self.val_map.compute()["map"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


quiet = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
trainer = pl.Trainer(num_processes=int(os.environ.get("WORLD_SIZE", 2)), strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Detector(), *[DataLoader(torch.randn(8, 4), batch_size=8)] * 2)
