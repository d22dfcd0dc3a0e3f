"""What torchmetrics computes, and what Lightning and the Transformers Trainer log of an evaluation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..agent import stacks
from ..agent.patching import after_import, wrap
from ..agent.writing.journal import contained, journal
from ..protocol.comparison import EvaluatedRecord
from . import exchange, inputs
from .exchange import progress

MOST_NUMBERS = 64  # of one value
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")

_counter = exchange.Counter("value")
_depth = [0]  # of calls within a metric


def _numbers(value: Any, name: str) -> Iterator[tuple[str, list[float]]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _numbers(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, torch.Tensor) and value.numel() <= MOST_NUMBERS and not value.is_complex():
        yield name, value.detach().double().flatten().tolist()
    elif isinstance(value, (int, float)) or type(value).__module__ == "numpy" and not value.shape:
        yield name, [float(value)]


@contained
def _notice(value: Any, name: str = "", is_approximate: bool = False) -> None:
    """Before the first step, the weights have not all been handed over."""
    for key, own in _numbers(value, name) if progress.step and not progress.is_over else ():
        place = _counter.next_key(key)
        if not exchange.IS_BASELINE:
            exchange.put(place, own)
        elif theirs := exchange.get(place):
            values = list(map(repr, theirs[0])), list(map(repr, own))
            record = EvaluatedRecord(progress.step, key, *values, stacks.user_stack(), bool(inputs.is_narrow))
            record.is_logged, record.is_approximate = not name, is_approximate
            journal.write(record)


def _within_metric(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _depth[0] += 1
    try:
        return original(*args, **kwargs)
    finally:
        _depth[0] -= 1


def _wrap_compute(original: Callable[..., Any], metric: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    synced, name = original(metric, compute), type(metric).__name__

    @functools.wraps(synced)
    def noticing(*args: Any, **kwargs: Any) -> Any:
        value = _within_metric(synced, *args, **kwargs)
        if not _depth[0] and "lightning" not in type(metric).__module__:
            _notice(value, name)
        return value

    return noticing


def _watch_torchmetrics(module: Any) -> None:
    wrap(module.Metric, "_wrap_compute", _wrap_compute)
    wrap(module.Metric, "forward", _within_metric)  # which gives the value of one rank's batch


def _lightning_evaluated(original: Callable[..., Any], loop: Any, /) -> Any:
    results = original(loop)
    for logged in results:
        _notice(logged)
    return results


def _trainer_evaluated(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = original(*args, **kwargs)
    for key, value in (output.metrics or {}).items():
        if not key.endswith(_TIMINGS):
            # The Trainer's own loss is a mean of the batches' means, which depends on how they were cut.
            _notice({key: value}, is_approximate=key == f"{kwargs.get('metric_key_prefix', 'eval')}_loss")
    return output


def install() -> None:
    after_import("torchmetrics.metric", _watch_torchmetrics)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(
            f"{package}.loops.evaluation_loop",
            lambda module: wrap(module._EvaluationLoop, "on_run_end", _lightning_evaluated),
        )
    after_import("transformers.trainer", lambda module: wrap(module.Trainer, "evaluation_loop", _trainer_evaluated))
