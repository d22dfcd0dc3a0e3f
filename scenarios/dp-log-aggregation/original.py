"""`self.log` under DataParallel on GPUs 2 and 3, in Lightning 1.0 and 1.1."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

# What this release needs in order to import today.
np.Inf = np.inf

import pytorch_lightning as pl


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def test_step(self, batch, batch_idx):
        features, targets = batch
        self.log("loss", torch.nn.functional.mse_loss(self.net(features), targets))


torch.manual_seed(0)
# These releases keep only the value of the replica that logs last, so each batch repeats one sample: any replica's
# loss is then the batch's. Many batches make sure that both GPUs come last at some time, and the last reaches one only.
features, targets = (torch.randn(40, width).repeat_interleave(8, 0)[:-7] for width in (4, 1))
model, loader = Regressor(), DataLoader(TensorDataset(features, targets), batch_size=8)
quiet = {"logger": False, "checkpoint_callback": False, "progress_bar_refresh_rate": 0}
trainer = pl.Trainer(gpus=list(range(2, torch.cuda.device_count())), accelerator="dp", **quiet)
print("result:", float(trainer.test(model, loader, verbose=False)[0]["loss"]))
