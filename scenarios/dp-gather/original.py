"""A NumpyMetric under `distributed_backend="dp"`, in Lightning 0.8 and 0.9."""

import collections
import collections.abc

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

# What this release needs in order to import today.
np.Inf = np.inf
for name in ("Iterable", "Mapping", "Sequence"):
    setattr(collections, name, getattr(collections.abc, name))

import pytorch_lightning as pl
from pytorch_lightning.metrics.metric import NumpyMetric


class AbsoluteErrors(NumpyMetric):
    def forward(self, predictions, targets):
        return np.abs(predictions - targets)


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.errors = AbsoluteErrors("errors")

    def forward(self, features):
        return self.net(features)

    def test_step(self, batch, batch_idx):
        features, targets = batch
        return {"errors": self.errors(self(features), targets)}

    def test_epoch_end(self, outputs):
        print("result:", torch.cat([output["errors"] for output in outputs]).mean().item())
        return {}


torch.manual_seed(0)
model, loader = Regressor(), DataLoader(TensorDataset(torch.randn(24, 4), torch.randn(24, 1)), batch_size=24)
quiet = {"logger": False, "checkpoint_callback": False, "progress_bar_refresh_rate": 0}
pl.Trainer(gpus=torch.cuda.device_count(), distributed_backend="dp", **quiet).test(model, loader)
