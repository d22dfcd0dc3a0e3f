"""Samples of what each rank trains on: a forward's inputs, the DataLoader's batch, the output and the loss.

Ranks may give the model the same input and differ in their targets, which shows only in the batch or in the loss.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch

from ....protocol.training import BatchRecord, PassRecord
from ... import hooks, stacks
from ...patching import wrap
from ...threads import process
from ...writing.journal import contained, journal
from ..collectives import graphs
from . import digests, replicas
from .replicas import Replica

Digest = Optional[Callable[[], int]]  # to be called once the values have come from the GPU


class _Forward(NamedTuple):
    record: BatchRecord
    inputs: Callable[[], int]
    loaded: Digest
    output: Digest = None


on_batch: list[Callable[[Any, Any, int], None]] = []  # with a loader's iterator, and the batch's number from 1
_loaded: list[Digest] = []  # the digest of a DataLoader's latest batch, if a sampled forward is next
_awaiting_loss: dict[Replica, _Forward] = {}
os.register_at_fork(after_in_child=_awaiting_loss.clear)


def install() -> None:
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    hooks.backward.append(_notice_backward)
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
    if (number := getattr(iterator, "_num_yielded", 0)) == 1:
        journal.write(PassRecord())
    for observe in on_batch:
        observe(iterator, batch, number)
    if torch.is_grad_enabled() and any(replicas.is_sampled(replica.forwards) for replica in replicas.known):
        _loaded[:] = [_digest(batch)]


def _digest(value: Any) -> Digest:
    if graphs.is_capturing():
        return None
    with digests.unseen():
        return digests.of_batch(value)


def _sample_inputs(replica: Replica, inputs: Any) -> None:
    _write(replica, loss=None, has_backward=False)  # an earlier forward
    if replicas.is_sampled(replica.forwards) and (digest := _digest(inputs)):
        record = BatchRecord(replica.group.id, replica.number, "", replica.forwards, stacks.user_stack())
        _awaiting_loss[replica] = _Forward(record, digest, next(iter(_loaded), None))


def _sample_output(replica: Replica, output: Any) -> None:
    if (forward := _awaiting_loss.get(replica)) and forward.output is None:
        _awaiting_loss[replica] = forward._replace(output=_digest(output))


@contained
def _notice_backward(losses: Any) -> None:
    loss = _digest(losses) if _awaiting_loss else None
    for replica in list(_awaiting_loss):
        _write(replica, loss, has_backward=True)


def _write(replica: Replica, loss: Digest, has_backward: bool) -> None:
    if replica not in _awaiting_loss:
        return
    record, inputs, loaded, output = _awaiting_loss.pop(replica)
    replicas.write_later(
        lambda: dataclasses.replace(
            record,
            digest=inputs(),
            loaded=loaded() if loaded else None,
            output=output() if output else None,
            loss=loss() if loss else None,
            has_backward=has_backward,
        )
    )
