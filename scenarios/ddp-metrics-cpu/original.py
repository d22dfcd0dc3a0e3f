"""`move_metrics_to_cpu=True` under DDP, in Lightning 1.4. Lightning 2.0 removed the option."""

import os

import numpy as np
import torch
from torch.utils.data import DataLoader

# What this release needs in order to import today.
np.Inf = np.inf

import pytorch_lightning as pl
from torchmetrics import Accuracy


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)
        self.accuracy = Accuracy()

    def training_step(self, batch, batch_idx):
        scores, labels = self.net(batch), (batch[:, 0] > 0).long()
        loss = torch.nn.functional.cross_entropy(scores, labels)
        self.accuracy(scores.argmax(1), labels)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
quiet = {"logger": False, "checkpoint_callback": False, "progress_bar_refresh_rate": 0}
gpus = int(os.environ.get("WORLD_SIZE", 2))
trainer = pl.Trainer(gpus=gpus, accelerator="ddp", move_metrics_to_cpu=True, max_epochs=1, **quiet)
trainer.fit(Classifier(), DataLoader(torch.randn(840, 4), batch_size=840))
print("result:", float(trainer.callback_metrics["accuracy"]))
