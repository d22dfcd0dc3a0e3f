"""Prints the seconds that one small all-reduce takes: `collectives.py COUNT DEPTH [PER_SECOND]`."""

import statistics
import sys
import time

import torch
import torch.distributed as dist


def at_depth(depth, count, pause):
    if depth:
        return at_depth(depth - 1, count, pause)
    data, blocks = torch.ones(4), []
    for _ in range(count // 100):
        start = time.perf_counter()
        for _ in range(100):
            dist.all_reduce(data)
            if pause:
                time.sleep(pause)
        blocks.append((time.perf_counter() - start) / 100)
    return statistics.median(blocks)


dist.init_process_group("gloo")
print("started", flush=True)
seconds = at_depth(int(sys.argv[2]), int(sys.argv[1]), 1 / float(sys.argv[3]) if sys.argv[3:] else 0)
if dist.get_rank() == 0:
    print(seconds)
dist.destroy_process_group()
