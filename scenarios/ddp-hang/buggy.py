"""Validation accuracy, computed at the end of an epoch and printed by rank 0. Run it with `python`."""

import os

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 3)
        self.val_acc = MulticlassAccuracy(num_classes=3, average="micro")

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return torch.nn.functional.cross_entropy(self.net(features), labels)

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        self.val_acc.update(self.net(features), labels)

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            accuracy = self.val_acc.compute()
            print("result:", accuracy.item())
        self.val_acc.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def one_batch():
    # 840 samples split evenly over 1 to 8 ranks, so every rank count trains the same model.
    features = torch.randn(840, 8)
    return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=840)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 2)),
        strategy="ddp",
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), one_batch(), one_batch())
