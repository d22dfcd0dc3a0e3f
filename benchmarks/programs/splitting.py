"""Prints the seconds of `scatter` and `gather`, the reference library's and torch's, as JSON. It needs two GPUs."""

import json
import timeit

import torch
from torch.nn import parallel

from devcheck import reference


def pair(ours, theirs, number):
    return [[timeit.timeit(each, number=number) / number for each in (ours, theirs)] for _ in range(5)]


def figures(rows, number):
    batch = torch.randn(rows, 256)
    shards = reference.scatter(batch, [0, 1])
    return {
        f"`scatter`, {rows:,} rows": pair(
            lambda: reference.scatter(batch, [0, 1]), lambda: parallel.scatter(batch, [0, 1]), number
        ),
        f"`gather`, {rows:,} rows": pair(
            lambda: reference.gather(shards, 0), lambda: parallel.gather(shards, 0), number
        ),
    }


print(json.dumps({**figures(64, 500), **figures(6_400, 20)}))
