"""Prints each model's seconds for a step, and the peak memory, as JSON. It uses a GPU and DDP if it has them.

KERNEL_MS is for the stand-in, whose kernels take no time: it adds one of that length to each step.
"""

import ctypes
import json
import os
import resource
import statistics
import sys
import time

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def block():
    return Residual(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1))


def encoder_layer():
    return nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, dropout=0)


MODELS = {
    "transformer": (lambda: [encoder_layer(), encoder_layer()], (16, 64, 128), 150 if "RANK" in os.environ else 40),
    "resnet": (lambda: [nn.Conv2d(3, 32, 3, padding=1), block(), block(), block()], (16, 3, 32, 32), 15),
    "mlp": (lambda: [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)], (32, 32), 1000),
}


takes_turns = "TURNS" in os.environ and os.environ["RANK"] == "0"  # see `taking_turns` in measuring.py
kernel_ms = int(os.environ["KERNEL_MS"]) if "KERNEL_MS" in os.environ else None


def step_seconds(name, device):
    layers, shape, steps = MODELS[name]
    model = nn.Sequential(*layers()).to(device)
    model = nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
    optimizer, times = torch.optim.Adam(model.parameters()), []
    for step in range(steps + 3):
        if step == 3 and takes_turns:
            print("ready", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.001)
        data = torch.randn(shape)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(data.to(device)).square().mean()
        if kernel_ms:
            ctypes.CDLL(None).standin_work(None, kernel_ms)
        loss.backward()
        optimizer.step()
        if kernel_ms is not None:
            loss.item()
        times.append(time.perf_counter() - start)
    if takes_turns:
        print("done", flush=True)
    return statistics.mean(times[3:])


if "RANK" in os.environ:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    torch.manual_seed(int(os.environ["RANK"]))
figures = {name: step_seconds(name, "cuda" if torch.cuda.is_available() else "cpu") for name in sys.argv[1:]}
if os.environ.get("RANK", "0") == "0":
    print(json.dumps({**figures, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
    time.sleep(0.1)  # or a thread of gloo's may abort as Python finalises
