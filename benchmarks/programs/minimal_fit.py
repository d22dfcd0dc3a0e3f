"""The least that a scenario would cost under a torchrun of its own."""

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, logger=False, limit_val_batches=0)
trainer.fit(BoringModel())
