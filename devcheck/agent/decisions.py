"""The values that drive early stopping, checkpoint choice and learning-rate schedules."""

from __future__ import annotations

import collections
import sys
from typing import Any

import torch

from . import digests, replicas, stacks, vocabulary
from .patching import LIGHTNING_PACKAGES, after_import, before

_counts: collections.Counter[tuple[int, str]] = collections.Counter()


def install() -> None:
    before(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", _schedule)
    for package in LIGHTNING_PACKAGES:
        after_import(f"{package}.callbacks.early_stopping", _watch_early_stopping)
        after_import(f"{package}.callbacks.model_checkpoint", _watch_checkpoints)


def _watch_early_stopping(module: Any) -> None:
    def observe(callback: Any, current: Any) -> None:
        _record(replicas.latest(), "early stopping", callback.monitor, current)

    before(module.EarlyStopping, "_evaluate_stopping_criteria", observe)


def _watch_checkpoints(module: Any) -> None:
    def observe(callback: Any, *args: Any, current: Any = None, **_: Any) -> None:
        if callback.save_top_k != -1:  # keeping all is no choice
            value = args[-1] if current is None and args else current
            _record(replicas.latest(), "the choice of checkpoint", callback.monitor, value)

    before(module.ModelCheckpoint, "check_monitor_top_k", observe)


def _schedule(scheduler: Any, metrics: Any = None, *_: Any, **__: Any) -> None:
    callers = (frame for frame in stacks.walk(sys._getframe(1)) if frame.f_code.co_name == "_update_learning_rates")
    key = next((stacks.variables(frame).get("monitor_key") for frame in callers), None)
    with digests.unseen():
        replica = replicas.trained_by(scheduler.optimizer)  # a model of each rank's own may have its own schedule
    _record(replica, "the learning-rate schedule", key or "", metrics)


def _record(replica: replicas.Replica | None, drives: str, key: str, value: Any) -> None:
    if replica is None or value is None:
        return
    series = f"{drives} {key}"
    count = _counts[id(replica), series]
    _counts[id(replica), series] += 1
    with digests.unseen():
        number = digests.of_number(value) if replicas.is_sampled(count) else None
    if number:
        fields = {"drives": drives, "key": key, "logged_at": vocabulary.logged_at(key)}
        replica.write("decision", series, count, value=lambda: repr(number()), **fields)  # JSON has no NaN
