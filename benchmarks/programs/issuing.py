"""Prints, as JSON, the CPU time that one thread takes to issue each of some small NCCL calls."""

import json
import statistics
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

torch.cuda.set_device(0)
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
data, gathered = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")


def at_depth(depth, action):
    return at_depth(depth - 1, action) if depth else action()


def cpu_seconds(call):
    blocks = []
    for _ in range(30):
        start = time.thread_time()
        for _ in range(200):
            call()
        blocks.append((time.thread_time() - start) / 200)
        torch.cuda.synchronize()
    return statistics.median(blocks)


def all_reduce():
    dist.all_reduce(data)


CALLS = {
    "an all-reduce": (0, all_reduce),
    "an all-reduce, 60 frames deep": (60, all_reduce),
    "an all-reduce, under 60 new frames": (0, lambda: at_depth(60, all_reduce)),
    "an asynchronous all-reduce and its wait": (60, lambda: dist.all_reduce(data, async_op=True).wait()),
    "a broadcast": (60, lambda: dist.broadcast(data, 0)),
    "an all-gather into a list": (60, lambda: dist.all_gather([gathered], data)),
    "a functional all-reduce and its wait": (60, lambda: functional.all_reduce(data, "sum", dist.group.WORLD).wait()),
}
print(json.dumps({name: at_depth(depth, lambda call=call: cpu_seconds(call)) for name, (depth, call) in CALLS.items()}))
dist.destroy_process_group()
