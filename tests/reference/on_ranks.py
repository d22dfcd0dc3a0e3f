"""Runs on three ranks over virtual NCCL. Every rank draws the same data, and knows the single-process answer."""

import collections
import copy
import dataclasses
import json
import os
import pickle
import random
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from metric_table import METRICS

from devcheck.reference import SyncError, aggregate, all_gather, all_reduce, compute

RANK, RANKS = int(os.environ["RANK"]), 3
Point = collections.namedtuple("Point", "x y")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.uint8, torch.bool, torch.complex64]


@dataclasses.dataclass
class Box:
    corners: object


def random_tree(draw, depth=3):
    kind = draw.randrange(9 if depth else 4)
    if kind < 3:
        shape = [draw.choice([0, 1, 3, 90]) for _ in range(draw.randrange(3))]
        values = torch.randn(shape, generator=torch.Generator().manual_seed(draw.randrange(99))).abs()
        return values.to(draw.choice(["cpu", "cuda"]), draw.choice(DTYPES)).t()
    if kind == 3:
        return draw.choice([None, 7, 2.5, True, np.arange(3), np.float32(1)])
    parts = [random_tree(draw, depth - 1) for _ in range(draw.randrange(4))]
    return [parts, tuple(parts), dict(enumerate(parts)), Point(parts, 1), Box(parts)][kind - 4]


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, Box):
        assert_same(one.corners, other.corners)
    elif isinstance(one, list | tuple | dict):
        for pair in zip(*(each.items() if isinstance(each, dict) else each for each in (one, other)), strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor):
        assert (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)
    else:
        assert np.array_equal(one, other)


def issued():
    return dist.group.WORLD._get_backend(torch.device("cuda"))._get_sequence_number_for_group()


def any_trees_are_gathered_in_two_collectives():
    for seed in range(150):
        trees = [random_tree(random.Random(seed * RANKS + rank)) for rank in range(RANKS)]
        before = issued()
        assert_same(all_gather(trees[RANK]), trees)
        assert 1 <= issued() - before <= 2


def leaves_are_reduced_over_the_ranks_that_have_them():
    trees = [{"a": torch.ones(2), "n": 1, "l": [1.0]}, None, {"a": torch.full((2,), 3.0).cuda(), "l": [3.0, 5.0]}]
    for op, a, first in [("sum", 4, 4), ("mean", 2, 2), ("min", 1, 1), ("max", 3, 3)]:
        result = all_reduce(trees[RANK], op)
        assert (result["a"].tolist(), result["n"], result["l"]) == ([a, a], 1, [first, 5])
        assert result["a"].is_cuda == (RANK == 2)


def steps_and_ranks_aggregate_to_the_single_process_mean():
    shards = torch.arange(10.0).split([1, 6, 3])
    own = [shards[:2], [], shards[2:]][RANK]
    assert aggregate([each.mean().cuda() for each in own], map(len, own), across_ranks=True).item() == 4.5


def disagreements_raise_the_same_error_on_every_rank():
    class Mean(tm.Metric):
        def __init__(self, reduction):
            super().__init__()
            self.add_state("value", torch.tensor(0.0), reduction)

        def update(self, value):
            self.value = torch.tensor(float(value))

        def compute(self):
            return self.value

    def updated(metric):
        for _ in range(RANK + 1):
            metric.update(RANK)
        return metric

    for action, says in [
        (lambda: all_reduce({"x": torch.ones(RANK + 1)}), r"tree\['x'\] has the shapes"),
        (lambda: all_reduce([1] if RANK else {"a": 1}), "differs in kind"),
        (lambda: all_reduce(1, "max" if RANK else "sum"), "op is"),
        (lambda: all_gather(object() if RANK == 1 else 1), "on rank 1"),
        (lambda: aggregate([1], [1] * (RANK + 1), across_ranks=True), "1 values and 2 weights"),
        (lambda: compute(tm.SumMetric() if RANK else tm.MaxMetric()), "different metrics"),
        (lambda: compute(updated(Mean("mean"))), "plain mean"),
        (lambda: compute(updated(Mean(None))), "order of updates"),
        (lambda: compute(updated(tm.wrappers.Running(tm.SumMetric()))), "no order"),
    ]:
        with pytest.raises(SyncError, match=says) as raised:
            action()
        assert len(set(all_gather(str(raised.value)))) == 1


def gives_the_single_process_value(make, draw):
    for seed, counts in enumerate([(3, 1, 2), (0, 3, 1), (0, 0, 2)]):
        torch.manual_seed(seed)
        batches = [[draw(4 + step + rank) for step in range(count)] for rank, count in enumerate(counts)]
        single, own = make(), make()
        for rank, theirs in enumerate(batches):
            for batch in theirs:
                for metric in (single, own) if rank == RANK else (single,):
                    metric.update(*batch)
        for each in single.modules():
            each._to_sync = False
        state = [copy.deepcopy(each.metric_state) for each in own.modules() if isinstance(each, tm.Metric)]
        torch.testing.assert_close(compute(own), single.compute(), rtol=1e-4, atol=1e-4, equal_nan=True)
        assert_same([each.metric_state for each in own.modules() if isinstance(each, tm.Metric)], state)


CHECKS = [
    any_trees_are_gathered_in_two_collectives,
    leaves_are_reduced_over_the_ranks_that_have_them,
    steps_and_ranks_aggregate_to_the_single_process_mean,
    disagreements_raise_the_same_error_on_every_rank,
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl")
    pickle.loads = pickle.load = pickle.Unpickler = None
    faults = {}
    work = [(check.__name__, check, ()) for check in CHECKS]
    for name, check, arguments in work + [(name, gives_the_single_process_value, row) for name, row in METRICS.items()]:
        try:
            faults[name] = check(*arguments) or ""
        except Exception:
            faults[name] = traceback.format_exc()
    Path(f"faults-{RANK}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()
