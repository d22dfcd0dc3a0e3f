"""Validation under DataParallel, with a metric written in NumPy. Run it with `python`."""

import numpy as np
import torch
from torch.nn import DataParallel


def numpy_absolute_error(predictions, targets):
    # As Lightning's NumpyMetric did: to NumPy, and back to a tensor, which is on the CPU.
    errors = np.abs(predictions.cpu().numpy() - targets.cpu().numpy())
    return torch.from_numpy(errors)


class ValidationStep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def forward(self, features, targets):
        return {"errors": numpy_absolute_error(self.net(features), targets)}


torch.manual_seed(0)
step = DataParallel(ValidationStep().cuda())
with torch.no_grad():
    output = step(torch.randn(21, 4), torch.randn(21, 1))
print("result:", output["errors"].mean().item())
