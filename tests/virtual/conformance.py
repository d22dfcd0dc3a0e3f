"""Runs the lines of conformance.txt on whatever GPUs there are, and writes what is wrong with each as JSON."""

import ast
import copy
import gc
import io
import json
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

NEEDS_TWO = re.compile(r"\b(h|hs|hi)\b|cuda:1|(device|device_index|to|cuda)\(1\)|\[0, 1\][,)].*\(c\)")


def within(context, action):
    with context:
        return action()


def in_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def stepped(optimizer_class, **options):
    model = nn.Linear(2, 2).cuda()
    optimizer = optimizer_class(model.parameters(), lr=0.1, **options)
    model(torch.ones(2, device="cuda")).sum().backward()
    optimizer.step()
    return optimizer.state[model.weight]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value * 2

    @staticmethod
    def backward(context, gradient):
        return torch.cat([gradient, torch.zeros(0, 2, device="cuda")]) * torch.full((2,), 2, device=gradient.device)


def devices(result):
    return (
        {str(result.device)}
        if isinstance(result, torch.Tensor)
        else {name for each in result for name in devices(each)}
    )


def fault(line):
    code, outcome = line.split(" => ")
    names = {**globals(), "copy": copy, "pickle": pickle, "np": np, "F": F, "checkpoint": checkpoint}
    for letter, device in zip("cgh", ["cpu", *range(torch.cuda.device_count())], strict=False):
        made = {"": torch.ones(2, 2), "s": torch.tensor(1.0), "i": torch.arange(2)}
        names.update({letter + suffix: tensor.to(device) for suffix, tensor in made.items()})
    statements = ast.parse(code).body
    last = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.Constant(None)
    if "memory_allocated" in code:
        gc.collect()
    try:
        exec(ast.unparse(ast.Module(statements, [])), names)
        result = eval(ast.unparse(last), names)
    except Exception as error:
        return "" if outcome.startswith("! ") and outcome[2:] in str(error) else f"raised {error!r}"
    if outcome.startswith("== "):
        return "" if result == eval(outcome[3:]) else f"gave {result!r}"
    return "" if not outcome.startswith("!") and devices(result) == {outcome} else f"gave {result!r}"


if __name__ == "__main__":
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    lines = [line for line in Path(__file__).with_suffix(".txt").read_text().splitlines() if line and line[0] != "#"]
    runnable = [line for line in lines if torch.cuda.device_count() > 1 or not NEEDS_TWO.search(line)]
    Path(sys.argv[1]).write_text(json.dumps({line: fault(line) for line in runnable}))
    dist.destroy_process_group()
