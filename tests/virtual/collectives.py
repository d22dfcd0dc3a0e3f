"""Gives each collective odd arguments on two NCCL ranks, and writes a line with what came of each call.

torchrun --nproc-per-node 2 collectives.py OUTCOMES.jsonl
"""

import json
import os
import sys
import warnings

import torch
import torch.distributed as dist

ODD = {
    "plain": lambda rows: torch.ones(rows, 4).cuda(),
    "transposed": lambda rows: torch.ones(4, rows).cuda().t(),
    "with gaps": lambda rows: torch.ones(rows, 8).cuda()[:, ::2],
    "sparse": lambda rows: torch.empty(rows, 4, layout=torch.sparse_coo, device="cuda"),
    "longer": lambda rows: torch.ones(rows + 2, 4).cuda(),
    "flat": lambda rows: torch.ones(rows * 4).cuda(),
    "channels last": lambda rows: torch.ones(rows, 1, 2, 2).cuda().permute(0, 3, 1, 2),
    "on the CPU": lambda rows: torch.ones(rows, 4),
    **{
        name: lambda rows, name=name: torch.ones(rows, 4).to(getattr(torch, name)).cuda()
        for name in ("bfloat16", "int32", "int16", "bool", "complex64")
    },
}
# Each takes what makes a result, and what makes an input.
CALLS = {
    "all_reduce": lambda result, given: dist.all_reduce(given(4)),
    "broadcast": lambda result, given: dist.broadcast(given(4), 0),
    "reduce": lambda result, given: dist.reduce(given(4), 0),
    "all_gather": lambda result, given: dist.all_gather([result(4), result(4)], given(4)),
    "all_gather_into_tensor": lambda result, given: dist.all_gather_into_tensor(result(8), given(4)),
    "reduce_scatter": lambda result, given: dist.reduce_scatter(result(4), [given(4), given(4)]),
    "reduce_scatter_tensor": lambda result, given: dist.reduce_scatter_tensor(result(4), given(8)),
    "all_to_all": lambda result, given: dist.all_to_all([result(4), result(4)], [given(4), given(4)]),
    "all_to_all_single": lambda result, given: dist.all_to_all_single(result(4), given(4)),
    # Each rank is its own root in a group of one, as only a root looks at the list.
    "gather": lambda result, given: dist.gather(given(4), [result(4)], dist.get_rank(), alone),
    "scatter": lambda result, given: dist.scatter(result(4), [given(4)], dist.get_rank(), alone),
    "send and recv": lambda result, given: dist.recv(given(4), 0) if dist.get_rank() else dist.send(given(4), 1),
}
ONE_TENSOR = ("all_reduce", "broadcast", "reduce", "send and recv")
# NCCL does not look at these sizes, and what it then does is undefined.
UNDEFINED = [(name, odd) for name in ("all_gather", "reduce_scatter", "all_to_all", "all_to_all_single")
             for odd in ("longer", "bfloat16", "int16", "bool", "complex64")]  # fmt: skip


def calls():
    for name, call in CALLS.items():
        for kind, odd in ODD.items():
            if name not in ("gather", "scatter") or kind not in ("int16", "complex64"):  # overlooked in a group of one
                yield f"{name}: all {kind}", call, odd, odd
            if (
                name not in ONE_TENSOR
                and kind not in ("plain", "sparse", "on the CPU")
                and (name, kind) not in UNDEFINED
            ):
                yield f"{name}: result {kind}", call, odd, ODD["plain"]
                yield f"{name}: input {kind}", call, ODD["plain"], odd


def outcome(call, result, given):
    try:
        call(result, given)
    except Exception as error:
        return [type(error).__name__, str(error)[:200]]
    return ["ok", ""]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    alone, _ = dist.new_subgroups(1)
    with open(sys.argv[1] if dist.get_rank() == 0 else os.devnull, "w", buffering=1) as file:
        for label, *call in calls():
            print(json.dumps([label, outcome(*call)]), file=file)
            torch.cuda.synchronize()
    dist.destroy_process_group()
