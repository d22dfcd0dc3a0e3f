"""Prints the reference library's seconds and its peers', for each job, as JSON. Run it with torchrun."""

import json
import statistics
import time
import tracemalloc

import accelerate
import torch
import torch.distributed as dist
import torchmetrics as tm
from torchmetrics import classification

from devcheck import reference

accelerator = accelerate.Accelerator(cpu=True)


def timed(action, repeats):
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def without_value(metric):
    """So that only the sync is timed."""
    for each in metric.modules():
        each.compute = lambda: None
    return metric


def list_state(entries):
    metric = tm.retrieval.RetrievalMAP()
    for entry in range(entries):
        metric.update(torch.rand(8), torch.rand(8) > 0.5, torch.full((8,), entry))
    return without_value(metric)


def collection():
    names = "Accuracy Precision Recall F1Score Specificity HammingDistance StatScores NegativePredictiveValue"
    names += " ConfusionMatrix CohenKappa"
    metrics = tm.MetricCollection([getattr(classification, f"Multiclass{name}")(5) for name in names.split()])
    metrics.update(torch.randn(32, 5), torch.randint(5, (32,)))
    return without_value(metrics)


def their_sync(metric):
    for each in metric.modules():
        if isinstance(each, tm.Metric):
            each.sync()
            each.unsync()


def leaves(count):
    return {f"leaf {at}": torch.randn(3 + dist.get_rank(), 4) for at in range(count)}


def peak_bytes(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


entries, metrics, tree = list_state(1_000), collection(), leaves(20)
JOBS = {
    "list": (lambda: reference.compute(entries), lambda: their_sync(entries), 1),
    "collection": (lambda: reference.compute(metrics), lambda: their_sync(metrics), 9),
    "leaves": (
        lambda: reference.all_gather(tree),
        lambda: accelerator.gather(accelerator.pad_across_processes(tree)),
        9,
    ),
}
figures = {
    name: [(timed(ours, 9), timed(theirs, repeats)) for _ in range(3)] for name, (ours, theirs, repeats) in JOBS.items()
}
more_entries, more_leaves = list_state(10_000), leaves(200)
larger = {"list": lambda: reference.compute(more_entries), "leaves": lambda: reference.all_gather(more_leaves)}
figures["growth"] = {
    name: (timed(action, 9) / timed(JOBS[name][0], 9), peak_bytes(action) / peak_bytes(JOBS[name][0]))
    for name, action in larger.items()
}
if dist.get_rank() == 0:
    print(json.dumps(figures))
dist.destroy_process_group()
