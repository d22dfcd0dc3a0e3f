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
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from metric_table import METRICS
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from devcheck.reference import SyncError, aggregate, all_gather, all_reduce, compute

RANK, RANKS = int(os.environ["RANK"]), 3
Point = collections.namedtuple("Point", "x y")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.uint8, torch.bool, torch.complex64]


@dataclasses.dataclass
class Box:
    corners: object


@dataclasses.dataclass
class Counted:
    x: torch.Tensor

    def __post_init__(self):
        self.n = len(self.x)


class Tagged(dict):
    pass


def on_every_rank(*strategies):
    """Every rank draws the same examples. Shrinking would put the ranks out of step."""
    options = {"deadline": None, "phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    return lambda check: settings(derandomize=True, database=None, max_examples=60, **options)(
        given(*strategies)(check)
    )


def for_each_rank(strategy):
    return st.lists(strategy, min_size=RANKS, max_size=RANKS)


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


def containers(keys):
    x, tagged = torch.ones(len(keys)), Tagged.fromkeys(keys, 1)
    tagged.tag = "".join(keys)
    return [
        Counted(x),
        tagged,
        collections.OrderedDict.fromkeys(keys, 1),
        collections.Counter(keys),
        collections.defaultdict([list, int][len(keys) % 2], tagged),
        collections.deque(keys, len(keys) + 1),
        collections.UserList(keys),
        BatchEncoding(dict.fromkeys(keys, x)),
        BaseModelOutput(x, (x,) if len(keys) % 2 else None),
        torch.ones(2, 2).max(0),
    ]


@on_every_rank(for_each_rank(st.none() | st.lists(st.sampled_from("abc"))))
def containers_arrive_as_their_rank_had_them(keys):
    def described(node):
        return type(node), repr(node), [repr(getattr(node, name, None)) for name in ("n", "tag", "hidden_states")]

    trees = [[] if each is None else containers(each) for each in keys]
    assert [list(map(described, tree)) for tree in all_gather(trees[RANK])] == [
        list(map(described, tree)) for tree in trees
    ]
    counters = [collections.Counter(each) for each in keys]
    total = all_reduce(counters[RANK])
    assert type(total) is collections.Counter and total == sum(counters, collections.Counter())


LIMITS = {"bool": 1, "uint8": 255, "int8": 127, "int16": 2**15 - 1, "int32": 2**31 - 1, "int64": 2**61, "float16": 6e4}


@on_every_rank(
    st.sampled_from(list(LIMITS)),
    st.sampled_from(["tensor", "array", "scalar", "python"]),
    for_each_rank(st.sampled_from([0, 0.5, 1])),
    st.sampled_from(["sum", "mean", "min", "max"]),
)
def no_type_of_number_wraps(dtype, form, shares, op):
    arrays = [np.array([share * LIMITS[dtype]]).astype(dtype) for share in shares]
    scale = 2**40 if form == "python" else 1
    exact = [array.item() * scale for array in arrays]
    own = {"tensor": torch.from_numpy(arrays[RANK]), "array": arrays[RANK], "scalar": arrays[RANK][0]}.get(
        form, exact[RANK]
    )
    expected = {"sum": sum(exact), "mean": sum(exact) / RANKS, "min": min(exact), "max": max(exact)}[op]
    for result in (all_reduce(own, op), aggregate([own], op=op, across_ranks=True)):
        result = result if form == "python" else result.item()
        assert result == (pytest.approx(expected, 1e-3) if isinstance(expected, float) else expected)


class RunningMean(tm.Metric):
    def __init__(self, per_update, reduction="mean"):
        super().__init__()
        self.per_update = per_update
        self.add_state("mean", torch.tensor(0.0), reduction)
        self.add_state("seen", torch.tensor(0, dtype=torch.uint8), "sum")

    def update(self, values):
        values = values.mean().view(1) if self.per_update else values
        self.mean = (self.mean * self.seen + values.sum()) / (self.seen + len(values))
        self.seen += len(values)

    def compute(self):
        return self.mean, self.seen


@on_every_rank(for_each_rank(st.lists(st.sampled_from([1, 2, 100]), max_size=2)).filter(any), st.booleans())
def a_weighted_mean_state_gives_the_single_process_value(sizes, per_update):
    draw = torch.Generator().manual_seed(0)
    batches = [[torch.rand(size, generator=draw) for size in each] for each in sizes]
    metric = RunningMean(per_update)
    for batch in batches[RANK]:
        metric.update(batch)
    data = torch.cat([batch.mean().view(1) if per_update else batch for each in batches for batch in each])
    mean, seen = compute(metric, weight=metric.seen.item())
    assert mean.item() == pytest.approx(data.mean().item(), abs=1e-5) and seen.item() == len(data)


class CountsOutside(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.count = 0

    def update(self, values):
        self.total += values.sum()
        self.count += len(values)

    def compute(self):
        return self.total / self.count


class KeepsOutside(CountsOutside):
    def __init__(self):
        super().__init__()
        self.kept = []

    def update(self, values):
        self.kept.append(values)

    def compute(self):
        return torch.cat(self.kept)


def once(metric, size):
    metric.update(torch.full((size,), float(RANK)))
    return metric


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
        (lambda: compute(once(RunningMean(False), RANK + 1)), "weight="),
        (lambda: compute(once(RunningMean(False, lambda states: states.mean(0)), RANK + 1)), "weight="),
        (lambda: compute(once(RunningMean(False), 1), weight=RANK or None), "weight="),
        (lambda: compute(once(RunningMean(False), 1), weight=RANK - 1), "not negative"),
        (lambda: compute(once(CountsOutside(), 2)), "`count` of CountsOutside.*add_state"),
        (lambda: compute(once(KeepsOutside(), 2)), "`kept` of KeepsOutside.*add_state"),
        (lambda: all_reduce(torch.tensor(2**62)), "does not fit int64"),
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
    containers_arrive_as_their_rank_had_them,
    no_type_of_number_wraps,
    a_weighted_mean_state_gives_the_single_process_value,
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
