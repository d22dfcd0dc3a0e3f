"""Replicas on GPU 2 and up log their loss, and the epoch's value is their mean. Run it with `python`."""

import torch

from devcheck.reference import aggregate

logged = []  # where Lightning's `self.log` kept each replica's value and batch size


class ValidationStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def forward(self, features, targets):
        loss = torch.nn.functional.mse_loss(self.net(features), targets)
        logged.append((loss, len(features)))
        return loss[None]


torch.manual_seed(0)
gpus = list(range(2, torch.cuda.device_count()))
step = torch.nn.DataParallel(ValidationStep().cuda(gpus[0]), device_ids=gpus)
with torch.no_grad():
    # A batch of one sample would reach one GPU only, and hide the fault.
    for features, targets in zip(torch.randn(23, 4).split(9), torch.randn(23, 1).split(9), strict=True):
        step(features, targets)

losses, sizes = zip(*logged, strict=True)
epoch_loss = aggregate(losses, sizes)
print("result:", epoch_loss.item())
