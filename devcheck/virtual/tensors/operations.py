"""An ordinary torch call: check where its tensors are, run it on the CPU, and place its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import machine
from ..machine import CPU, thread
from . import autocast, mode, places, randomness, rules, transfers
from .mode import Handler
from .places import PLAIN, Place, Tensor, claim, seen

_any_autocast = torch._C._is_any_autocast_enabled
_storage_of = torch._C.TensorBase.untyped_storage
_SEQUENCES = (list, tuple)
_NEVER_TENSORS = frozenset((int, float, bool, type(None), str, slice, torch.Size, torch.dtype))


def handler_for(name: str) -> Handler:
    draws, is_layer = randomness.draws(name), name in rules.LAYERS or name in rules.CONVOLUTIONS
    over_lists = name.startswith("_foreach_") and not name.endswith("_")

    def handle(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs or "pin_memory" in kwargs:
            return transfers.create(function, args, kwargs)
        place = _common_place([*args, *kwargs.values()] if kwargs else list(args))
        if place is None:
            return _handle_with_care(name, function, args, kwargs)
        if is_layer and place.gpu is not None and not place.gpu.is_working:
            machine.set_working(place.index)
        plainly = not draws and not _any_autocast()
        result = function(*args, **kwargs) if plainly else run(name, place, function, args, kwargs)
        return claim(result, _unpinned(place) if place.pinned else place)

    def handle_lists(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        results = handle(function, args, kwargs)
        for result, source in zip(results, next(each for each in args if isinstance(each, _SEQUENCES))):
            place, given = seen(source), seen(result)
            if place is not None and (given is None or given.index != place.index):
                places.put(result, place)
        return results

    return handle_lists if over_lists else handle


def _common_place(pending: list[Any]) -> Place | None:
    """The usual case, decided quickly: plain tensors that are all tagged with one device."""
    place = None
    try:
        for value in pending:
            kind = type(value)
            if kind in PLAIN:
                other = _storage_of(value)._place
                if place is None:
                    place = other
                elif other.index != place.index:
                    return None
            elif kind in _NEVER_TENSORS:
                continue
            elif isinstance(value, _SEQUENCES):
                pending += value
            elif isinstance(value, Tensor):
                return None
    except (AttributeError, RuntimeError, NotImplementedError):  # no tag, or no storage to hold one
        return None
    return place


def _unpinned(place: Place) -> Place:
    return Place(CPU, place.how, place.frame)


def _handle_with_care(name: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = rules.operands(args, kwargs)
    tensors = list(rules.tensors_in([*args, *kwargs.values()]))
    if len({each.place.index for each in given}) > 1:
        place = rules.rule_for(name)(name, given)
    else:
        place = given[0].place if given else None  # type: ignore[assignment]
    ambient = thread.ambient
    if len(given) < len(tensors) and ambient is not None and (place is None or all(each.is_scalar for each in given)):
        place = Place(ambient) if place is None or place.index == CPU else place
    if place is None:
        return function(*args, **kwargs) if tensors else transfers.create(function, args, kwargs)
    if place.pinned:
        place = _unpinned(place)
    if any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in tensors):
        function = _dispatching_in_python(function, place)
    return claim(run(name, place, function, args, kwargs), place)


def _dispatching_in_python(function: Any, place: Place) -> Callable[..., Any]:
    """DTensor and its like run Python beneath the call, which must see the GPUs as well."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with mode.reaching_python(place.index):
            return torch.overrides.redispatch_function(function, (), args, kwargs)

    return call if hasattr(torch.overrides, "redispatch_function") else function


def run(name: str, place: Place, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _any_autocast() and place.index != CPU:
        function = autocast.as_on_gpu(name, function)
    if randomness.draws(name):
        return randomness.call(place.index, function, args, kwargs)
    return function(*args, **kwargs)
