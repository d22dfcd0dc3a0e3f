"""What a `DistributedSampler` shares out, and in which order training gets it."""

from __future__ import annotations

import collections
import os
import weakref
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from ....protocol.training import SharingRecord, ShuffleRecord
from ... import hooks, stacks
from ...writing.journal import contained
from . import batches, columns, digests, replicas

MOST_PASSES, MOST_SERIES = 6, 8  # that are recorded
MOST_SHARINGS = 8


class _Pass:
    """Of a shuffling sampler, until two of its batches have been trained on."""

    def __init__(self, sampler: Any) -> None:
        self.order, self.length = _order(sampler), int(sampler.total_size)
        self.frames = stacks.user_stack()
        self.batches: list[list[batches.Digest]] = []
        self.trained_with: list[_Pass | None] | None = None  # the others that fed its latest backward
        self.is_recorded = False


_drawn: dict[_Pass | None, None] = {}  # from since the last backward, in order; None stands for any other loader
_recorded: collections.Counter[tuple[int, ...]] = collections.Counter()  # passes, by series
_shared: list[weakref.ref] = []  # the samplers that have been recorded
_sharings: collections.Counter[str] = collections.Counter()
os.register_at_fork(after_in_child=_drawn.clear)


def install() -> None:
    batches.on_batch.append(_notice_batch)
    hooks.backward.append(_notice_backward)


def _order(sampler: Any) -> int:
    return int(sampler.seed + sampler.epoch)


def _sampler_of(iterator: Any) -> Any:
    """A subclass may do anything with torch's order."""
    sampler: Any = getattr(iterator, "_index_sampler", None)
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    return sampler if type(sampler) is DistributedSampler else None


def _notice_batch(iterator: Any, batch: Any, number: int) -> None:
    if number == 1:
        _begin(iterator)
    current = getattr(iterator, "_watched_pass", None)
    if current and number <= 2:
        with digests.unseen():
            current.batches.append(digests.of_parts(batch))
    if torch.is_grad_enabled():
        _drawn[current] = None


def _begin(iterator: Any) -> None:
    iterator._watched_pass = None  # persistent workers keep their iterator
    if (sampler := _sampler_of(iterator)) is None or sampler.num_replicas < 2:
        return
    if sampler.shuffle and _recorded[_series(sampler.total_size)] < MOST_PASSES:
        iterator._watched_pass = _Pass(sampler)
    is_whole = torch.distributed.is_initialized() and sampler.num_replicas == torch.distributed.get_world_size()
    if is_whole and len(_shared) < MOST_SHARINGS and all(held() is not sampler for held in _shared):
        _shared.append(weakref.ref(sampler))
        _record_sharing(sampler)


def _record_sharing(sampler: Any) -> None:
    frames = stacks.user_stack()
    # Paths may differ by node. Counting by the line keeps a sampler that only one rank has from shifting the others.
    place = f"{[(frame.function, frame.line) for frame in frames]} {sampler.total_size}"
    _sharings[place] += 1
    series, order = f"{place} {_sharings[place]}", _order(sampler) if sampler.shuffle else None
    with digests.unseen():
        found, split_at = columns.of(sampler.dataset, sampler.total_size, sampler.num_replicas)
    replicas.write_later(lambda: SharingRecord(series, order, [each() for each in found], frames, split_at))


def _series(*lengths: int) -> tuple[int, ...]:
    """A new model may well be trained in the same order."""
    return len(replicas.known), *lengths


@contained
def _notice_backward(losses: Any) -> None:
    """It is not known which of several loaders is trained on, so their passes count as one."""
    drawn = list(_drawn)
    _drawn.clear()
    passes = list(filter(None, drawn))
    if passes and passes == drawn and not (first := passes[0]).is_recorded:
        earlier, first.trained_with = first.trained_with, drawn[1:]
        if earlier == drawn[1:] and len(first.batches) == 2:
            _record(passes)


def _record(passes: list[_Pass]) -> None:
    current, key = passes[0], _series(*(each.length for each in passes))
    current.is_recorded = True
    if _recorded[key] >= MOST_PASSES or (key not in _recorded and len(_recorded) >= MOST_SERIES):
        return
    _recorded[key] += 1
    series, order = list(_recorded).index(key), hash(tuple(each.order for each in passes))

    def make() -> ShuffleRecord:
        first, second = ([digest() if digest else 0 for digest in parts] for parts in current.batches)
        return ShuffleRecord(series, order, first, second, current.frames)

    replicas.write_later(make)
