"""Makes calls from torch's OpInfo database on whatever GPUs there are, and writes a line for each.

    python placements.py OUTCOMES.jsonl [--share 0.1] [--only NAME ...]

Each sample runs wholly on the first GPU, and then with each of its tensors in turn somewhere else.
On the stand-in, an operator that trusts its kernel's results may crash. Run this again to go on after that operator.
"""

import argparse
import itertools
import json
import random
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

MOST_SAMPLES, MOST_KINDS, MOST_TENSORS = 60, 6, 6


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def samples(op):
    """One for each way of passing tensors: which arguments, and which of them have no dimensions."""
    dtypes = op.supported_dtypes("cuda") & op.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.int64, torch.complex64) if each in dtypes), None)
    kinds = {}
    for sample in itertools.islice(op.sample_inputs("cpu", dtype) if dtype else (), MOST_SAMPLES):
        leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = list(filter(is_tensor, leaves))
        if tensors and all(each.numel() and each.layout is torch.strided for each in tensors):
            kind = (*sample.kwargs, *((at, each.dim() == 0) for at, each in enumerate(leaves) if is_tensor(each)))
            kinds.setdefault(kind, (leaves, layout))
    return list(kinds.values())[:MOST_KINDS]


def outcome(function, leaves, layout, at=None, device="cuda:0"):
    placed = [
        each.detach().to(device if number == at else "cuda:0", copy=True) if is_tensor(each) else each
        for number, each in enumerate(leaves)
    ]
    args, kwargs = tree_unflatten(placed, layout)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return [type(error).__name__, str(error)[:200]]
    return ["ok", " ".join(str(each.device) for each in tree_leaves(result) if is_tensor(each))]


def placements(function, leaves, layout):
    """A call counts only if it works with every tensor on one GPU."""
    positions = [at for at, each in enumerate(leaves) if is_tensor(each)][:MOST_TENSORS]
    works = outcome(function, leaves, layout)
    if works[0] != "ok":
        return
    yield "together", works
    for at in positions if len(positions) > 1 else ():
        yield f"{at} on the CPU", outcome(function, leaves, layout, at, "cpu")
        if torch.cuda.device_count() > 1:
            yield f"{at} on another GPU", outcome(function, leaves, layout, at, "cuda:1")
        shrunk = [*leaves[:at], leaves[at].flatten()[0], *leaves[at + 1 :]]
        if leaves[at].dim() and outcome(function, shrunk, layout)[0] == "ok":
            yield f"{at} as a CPU scalar", outcome(function, shrunk, layout, at, "cpu")


def calls(op):
    for number, (leaves, layout) in enumerate(samples(op)):
        for suffix, function in (("", op.op), ("_", op.inplace_variant)):
            for how, result in placements(function, leaves, layout) if function else ():
                yield f"{op.full_name}{suffix} #{number}: {how}", result


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with options.file.open("a+", buffering=1) as file:
        file.seek(0)
        begun = {json.loads(line)[0] for line in file}
        for op in op_db:
            is_chosen = (
                op.name in options.only if options.only else random.Random(op.full_name).random() < options.share
            )
            if is_chosen and op.full_name not in begun:
                print(json.dumps([op.full_name, ["begun", ""]]), file=file)
                for call in calls(op):
                    print(json.dumps(call), file=file)
