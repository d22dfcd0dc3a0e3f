"""Runs torch's OpInfo samples in float32 on `cuda:1`, forwards and backwards, and prints how each operator fares."""

import itertools
import json
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

DEVICE, MOST_SAMPLES = torch.device("cuda:1"), 4


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def run(op, sample):
    inputs = tensors_in(sample.input, sample.args, sample.kwargs)
    results = tensors_in(op(sample.input, *sample.args, **sample.kwargs))
    needing = [each for each in inputs if each.requires_grad]
    outputs = [each.abs() for each in results if each.requires_grad and each.layout is torch.strided]
    gradients = []
    if needing and outputs and op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cuda"):
        gradients = torch.autograd.grad(outputs, needing, list(map(torch.ones_like, outputs)), allow_unused=True)
    assert all(each is None or each.device == given.device for each, given in zip(gradients, needing, strict=False))
    is_placed = inputs and inputs[0].device == DEVICE and op.name != "to" and "device" not in sample.kwargs
    assert not is_placed or {each.device for each in results} <= {DEVICE}, [each.device for each in results]


def fate(op):
    try:
        samples = op.sample_inputs(str(DEVICE), torch.float32, requires_grad=op.supports_autograd)
        for sample in itertools.islice(samples, MOST_SAMPLES):
            run(op, sample)
    except Exception as error:
        return "limit" if type(error).__name__ == "VirtualGpuLimit" else repr(error)[:200]
    return "runs"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen = (op for op in op_db if random.Random(op.full_name).random() < float(sys.argv[1]))
    print(json.dumps({op.full_name: fate(op) for op in chosen if torch.float32 in op.supported_dtypes("cuda")}))
