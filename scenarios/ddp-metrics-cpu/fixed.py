"""A metric that stores every prediction is kept off the GPU. Run it with `python`."""

import os

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

from devcheck.reference import compute


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.auroc = BinaryAUROC()

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        self.auroc.update(self.net(features).squeeze(1).sigmoid(), labels)
        self.auroc.cpu()  # as Lightning's `move_metrics_to_cpu=True` did

    def on_validation_epoch_end(self):
        value = compute(self.auroc)
        print("result:", value.item())


if __name__ == "__main__":
    pl.seed_everything(0)
    features = torch.randn(840, 4)  # 840 samples split evenly over 1 to 8 ranks
    loader = DataLoader(TensorDataset(features, (features[:, 0] > 0).long()), batch_size=210)
    devices = int(os.environ.get("WORLD_SIZE", 2))
    trainer = pl.Trainer(accelerator="gpu", devices=devices, strategy="ddp", logger=False, enable_progress_bar=False)
    trainer.validate(Classifier(), loader, verbose=False)
