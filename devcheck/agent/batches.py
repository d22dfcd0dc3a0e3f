"""Samples of what each rank trains on: a forward's inputs, the DataLoader's batch, the output and the loss.

Ranks may give the model the same input and differ in their targets, which shows only in the batch or in the loss.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from . import digests, graphs, replicas, stacks
from .journal import contained, journal
from .patching import wrap
from .replicas import Replica
from .threads import process

_loaded: list[Any] = []  # the digest of a DataLoader's latest batch, if a sampled forward is next
_awaiting_loss: dict[Replica, tuple[int, dict[str, Any]]] = {}  # a sample's count and fields
os.register_at_fork(after_in_child=_awaiting_loss.clear)


def install() -> None:
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    replicas.on_forward.append(_sample_inputs)
    replicas.on_output.append(_sample_output)


def _next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
    _loaded.clear()
    batch = original(iterator)
    _notice_batch(iterator, batch)
    return batch


@contained
def _notice_batch(iterator: Any, batch: Any) -> None:
    process.batches += 1
    if getattr(iterator, "_num_yielded", 0) == 1:
        journal.write("pass")
    if torch.is_grad_enabled() and any(replicas.is_sampled(replica.forwards) for replica in replicas.known):
        _loaded[:] = [_digest(batch)]


def _digest(value: Any) -> Callable[[], int] | None:
    if graphs.is_capturing():
        return None
    with digests.unseen():
        return digests.of_batch(value)


def _sample_inputs(replica: Replica, inputs: Any) -> None:
    _write(replica)  # an earlier forward that had no backward of its own
    if replicas.is_sampled(replica.forwards) and (digest := _digest(inputs)):
        fields = {"digest": digest, "loaded": next(iter(_loaded), None), "frames": stacks.user_stack()}
        _awaiting_loss[replica] = replica.forwards, fields


def _sample_output(replica: Replica, output: Any) -> None:
    if replica in _awaiting_loss and "output" not in _awaiting_loss[replica][1]:
        _awaiting_loss[replica][1]["output"] = _digest(output)


@contained
def notice_backward(losses: Any) -> None:
    loss = _digest(losses) if _awaiting_loss else None
    for replica in list(_awaiting_loss):
        _write(replica, loss)


def _write(replica: Replica, loss: Callable[[], int] | None = None) -> None:
    if replica in _awaiting_loss:
        count, fields = _awaiting_loss.pop(replica)
        replica.write("batch", "batches", count, loss=loss, **fields)
