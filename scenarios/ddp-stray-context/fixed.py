"""Lightning is told to train on GPU 3 and up, after the script has picked a GPU by itself. Run it with `python`."""

import os

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

FIRST_GPU = 3


class Classifier(pl.LightningModule):
    def __init__(self, class_weights):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)
        self.loss = torch.nn.CrossEntropyLoss(class_weights, reduction="none")

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return self.loss(self.net(features), labels).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


if __name__ == "__main__":
    pl.seed_everything(0)
    class_weights = torch.tensor([1.0, 3.0])  # Lightning moves it with the model
    model = Classifier(class_weights)
    features = torch.randn(840, 4)  # 840 samples split evenly over 1 to 8 ranks
    trainer = pl.Trainer(
        accelerator="gpu",
        devices=[FIRST_GPU + rank for rank in range(int(os.environ.get("WORLD_SIZE", 2)))],
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(features, (features[:, 0] > 0).long()), batch_size=840))
    print("result:", model.net.weight.norm().item())
