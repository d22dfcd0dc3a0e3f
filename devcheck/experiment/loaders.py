"""The job records the samples of each batch before they are collated. The baseline collates all ranks' together."""

from __future__ import annotations

import collections
import math
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from ..agent import stacks
from ..agent.patching import wrap
from . import draws, exchange
from .exchange import progress

_IN_THIS_PROCESS = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}


class Fetched(NamedTuple):
    samples: list[bytes]
    indices: list[Any]
    batch: Any  # only if it cannot be made again from the samples
    backwards: int  # so far


_datasets: dict[int, tuple[Callable[[], Any], tuple]] = {}
_kinds: collections.Counter[str] = collections.Counter()
_passes = exchange.Counter("pass")


def _key_of(dataset: Any) -> tuple:
    """Frameworks rebuild loaders, so one is known by its data set: the Nth of its class."""
    if type(dataset).__name__ == "IterableDatasetShard":  # which Accelerate adds only for several processes
        dataset = dataset.dataset
    known = _datasets.get(id(dataset))
    if known is None or known[0]() is not dataset:
        _kinds[kind := type(dataset).__name__] += 1
        held = (lambda: dataset) if type(dataset) in (list, tuple, range, dict) else weakref.ref(dataset)
        known = _datasets[id(dataset)] = held, (kind, _kinds[kind])
    return known[1]


def _construct(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    _key_of(loader.dataset)
    if loader.num_workers:
        exchange.say("workers")
        vars(loader).update(_IN_THIS_PROCESS, _DataLoader__multiprocessing_context=None)


def _length(original: Callable[[Any], int], loader: Any) -> int:
    """A schedule may be made from it, before or after a framework has sharded the loader."""
    own, key = original(loader), ("length", _key_of(loader.dataset))
    at_line = (*key, stacks.nearest_user(sys._getframe()).f_lineno)
    if not exchange.IS_BASELINE:
        for each in (key, at_line) if not progress.is_over else ():
            exchange.put(each, (own, loader.batch_size))
        return own
    recorded = exchange.get(at_line) or exchange.get(key)
    return math.ceil(recorded[0][0] / _batches_in_one(loader.batch_size, recorded[0][1])) if recorded else own


def _batches_in_one(own_size: int | None, jobs_size: int | None) -> int:
    """A baseline with a larger batch takes as many of the job's as that accumulates."""
    return max(1, own_size // (jobs_size * exchange.ranks())) if own_size and jobs_size else 1


def _next_data(original: Callable[[Any], Any], iterator: Any) -> Any:
    if progress.is_over or progress.loading:
        return original(iterator)
    if not iterator._num_yielded:
        iterator._pass, iterator._fetches = _passes.next_key(_key_of(iterator._dataset)), 0
    draws.unreplayed.pause()
    progress.loading += 1
    try:
        if not exchange.IS_BASELINE:
            return _record(original, iterator)
        return _replay(iterator) if exchange.has((*iterator._pass, 0)) else original(iterator)
    finally:
        progress.loading -= 1
        draws.unreplayed.resume()


def _record(original: Callable[[Any], Any], iterator: Any) -> Any:
    fetcher, next_index, taken = iterator._dataset_fetcher, iterator._next_index, {}
    collate = fetcher.collate_fn

    def noting_index() -> Any:
        taken["index"] = next_index()
        return taken["index"]

    def noting_samples(samples: Any) -> Any:
        is_list = iterator._auto_collation and type(samples) is list
        taken["samples"] = list(map(exchange.encoded, samples)) if is_list else []  # collating may change them
        before = _random_state()
        batch = collate(samples)
        taken["batch"] = batch if not is_list or _random_state() != before else None
        return batch

    fetcher.collate_fn, iterator._next_index = noting_samples, noting_index
    try:
        batch = original(iterator)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        if "pickle" in str(error):
            exchange.say("samples", str(error))
        raise
    finally:
        fetcher.collate_fn = collate
        del iterator._next_index
    indices = list(map(repr, taken["index"])) if type(taken["index"]) is list else []
    fetched = Fetched(taken["samples"], indices, taken["batch"], progress.backwards)
    exchange.put((*iterator._pass, iterator._fetches), tuple(fetched))
    iterator._fetches += 1
    return batch


def _random_state() -> tuple:
    return draws.state_of_others(), exchange.encoded(torch.get_rng_state())


def _replay(iterator: Any) -> Any:
    first, own_size = _fetched(iterator._pass, 0), getattr(iterator._index_sampler, "batch_size", None)
    start, count = iterator._fetches, _batches_in_one(own_size, len(first[0].samples))
    iterator._fetches += count
    parts = [part for number in range(start, start + count) for part in _distinct(_fetched(iterator._pass, number))]
    if not parts:
        raise StopIteration
    if any(each.batch is not None for each in parts):
        return _joined([each.batch for each in parts])
    samples = [(index, sample) for each in parts for index, sample in _with_indices(each)]
    is_last, is_evaluation = (
        not exchange.has((*iterator._pass, start + count)),
        parts[-1].backwards == first[0].backwards,
    )
    if is_last and is_evaluation and len(parts) > 1 and parts[0].indices and parts[0].indices[0] != "None":
        samples = _without_padding(samples, iterator._pass, start)
    return iterator._collate_fn([pickle.loads(sample) for _, sample in samples])


def _fetched(key: tuple, number: int) -> list[Fetched]:
    return [Fetched(*each) for each in exchange.get((*key, number))]


def _with_indices(fetched: Fetched) -> list[tuple[Any, bytes]]:
    is_listed = len(fetched.indices) == len(fetched.samples)
    return list(zip(fetched.indices if is_listed else [None] * len(fetched.samples), fetched.samples))


def _distinct(parts: list[Fetched]) -> list[Fetched]:
    """Ranks that share one batch, as under tensor parallelism, count once."""
    return list({(*each.indices, *each.samples, exchange.encoded(each.batch)): each for each in parts}.values())


def _without_padding(samples: list[tuple[Any, bytes]], key: tuple, before: int) -> list[tuple[Any, bytes]]:
    """A sampler fills the last batches with samples from the first ones, which an evaluation must not count twice."""
    earlier = {
        each for number in range(min(before, 2)) for part in _fetched(key, number) for each in _with_indices(part)
    }
    kept = [each for each in dict.fromkeys(samples) if each not in earlier]
    if len(kept) < len(samples):
        exchange.say("padding", str(len(samples) - len(kept)))
    return kept


def _joined(batches: list[Any]) -> Any:
    """For batches that the data set makes itself, or whose collation draws random numbers."""
    is_mapping = isinstance(batches[0], collections.UserDict)
    flattened = [tree_flatten(each.data if is_mapping else each) for each in batches]
    leaves = []
    for parts in zip(*(each for each, _ in flattened)):
        if not all(
            isinstance(each, torch.Tensor) and each.dim() and each.shape[1:] == parts[0].shape[1:] for each in parts
        ):
            exchange.say("samples", "the ranks' batches cannot be joined")
            return batches[0]
        leaves.append(torch.cat(parts))
    joined = tree_unflatten(leaves, flattened[0][1])
    return type(batches[0])(joined) if is_mapping else joined


def install() -> None:
    wrap(DataLoader, "__init__", _construct)
    wrap(DataLoader, "__len__", _length)
    wrap(_SingleProcessDataLoaderIter, "_next_data", _next_data)
