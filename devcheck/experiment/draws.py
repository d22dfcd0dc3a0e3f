"""Random numbers: the baseline gets the ranks' own draws, joined along the batch."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ..agent import stacks
from ..agent.patching import wrap
from . import exchange
from .exchange import progress

MOST_BYTES = 64 << 20  # of one draw
_FACTORIES = (
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson".split()
)
_IN_PLACE = "normal_ uniform_ bernoulli_ exponential_ random_".split()
# Their draws end up in samples and weights, which are handed over anyway.
_ELSEWHERE = ("torch.utils.data", "torch.nn.init", "torch.distributed", "accelerate")

_counter = exchange.Counter("draw")
is_training: list[bool] = []  # from the first forward on


def join(parts: list[Any], shape: torch.Size) -> Any:
    """The ranks' tensors as one of this shape, or None."""
    first = parts[0]
    if first.shape == shape and all(each.shape == shape and each.equal(first) for each in parts):
        return first
    for dim in range(len(shape)):
        others = {(*each.shape[:dim], *each.shape[dim + 1 :]) for each in parts}
        if others == {(*shape[:dim], *shape[dim + 1 :])} and sum(each.size(dim) for each in parts) == shape[dim]:
            return torch.cat(parts, dim)
    return None


def _draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, caller = original(*args, **kwargs), stacks.nearest_foreign(sys._getframe())
    is_skipped = progress.is_over or progress.loading or stacks.module_of(caller).startswith(_ELSEWHERE)
    initialises = original.__name__ in _IN_PLACE and not is_training
    if is_skipped or initialises or type(result) is not torch.Tensor or result.is_meta:
        return result
    key = _counter.next_key(original.__name__, caller.f_code.co_name)
    if not exchange.IS_BASELINE:
        exchange.put(key, result.cpu() if result.nbytes <= MOST_BYTES else None)
        return result
    parts = exchange.get(key)
    if not parts or any(each is None for each in parts):
        joined = None
    elif (joined := join(parts, result.shape)) is None and not is_training and parts[0].shape == result.shape:
        joined = parts[0]  # such as a weight, which DDP takes from rank 0
    if joined is not None:
        result.data.copy_(joined)
    elif is_training:
        where = f"{caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
        exchange.say("draw", f"`{original.__name__}()` at {where}")
    return result


def state_of_others() -> int:
    """A digest of the generators that are not replayed: Python's and NumPy's."""
    numpy = sys.modules.get("numpy.random")
    return zlib.crc32(pickle.dumps((random.getstate(), numpy.get_state(legacy=False) if numpy else None)))


class Unreplayed:
    """Notices whether the training loop itself draws from those. A loader's draws are in its samples."""

    def __init__(self) -> None:
        self._last = 0
        self._drawn_from: list[int] = []

    def resume(self) -> None:
        self._last = state_of_others()

    def pause(self) -> None:
        if is_training and self._last and state_of_others() != self._last:
            self._drawn_from.append(self._last)

    def of_step(self) -> list[int]:
        """The states that it has drawn from since the last call."""
        self.pause()
        self.resume()
        drawn_from, self._drawn_from = self._drawn_from, []
        return drawn_from


unreplayed = Unreplayed()


def install() -> None:
    for name in _FACTORIES:
        wrap(torch, name, _draw)
    for name in _IN_PLACE:
        wrap(torch.Tensor, name, _draw)
