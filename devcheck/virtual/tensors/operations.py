"""An ordinary torch call: check where its tensors are, run it on the CPU, and place its results."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from .. import machine
from ..machine import CPU, thread
from . import autocast, dispatching, mode, places, randomness, rules, transfers
from .mode import Handler
from .places import PLAIN, Place, Tensor, claim, seen

_any_autocast = torch._C._is_any_autocast_enabled
_storage_of = torch._C.TensorBase.untyped_storage
_SEQUENCES = (list, tuple)
_NEVER_TENSORS = frozenset((int, float, bool, type(None), str, slice, torch.Size, torch.dtype))
_INHERITED = (Tensor.__torch_function__.__func__, torch._C._disabled_torch_function_impl)


def handler_for(name: str) -> Handler:
    draws, is_layer = randomness.draws(name), name in rules.LAYERS
    over_lists = name.startswith("_foreach_") and not name.endswith("_")

    def handle(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs or "pin_memory" in kwargs:
            return transfers.create(function, args, kwargs)
        place = _common_place([*args, *kwargs.values()] if kwargs else list(args))
        if place is None:
            return _handle_with_care(name, function, args, kwargs)
        if is_layer and place.gpu is not None and not place.gpu.is_working:
            machine.set_working(place.index)
        thread.computing_on = place.index
        plainly = not draws and not _any_autocast()
        result = function(*args, **kwargs) if plainly else run(name, place, function, args, kwargs)
        return claim(result, places.unpinned(place) if place.pinned else place)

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


def _handle_with_care(name: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if thread.handing_over:
        thread.handing_over = False
        return NotImplemented  # which makes torch ask the subclass
    given, tensors = rules.operands(args, kwargs), list(rules.tensors_in([*args, *kwargs.values()]))
    place = _likely_place(given, len(tensors))
    if place is None:
        return function(*args, **kwargs) if tensors else transfers.create(function, args, kwargs)
    if torch._C._is_torch_function_enabled() and any(map(_has_own_torch_function, tensors)):
        return claim(_hand_to_subclass(place, function, args, kwargs), place)
    is_wrapper = any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in tensors)
    if len({each.place.index for each in given}) > 1:
        if rule := rules.listed_for_function(name):
            place = places.unpinned(rule(name, given))
        elif is_wrapper:
            place = places.unpinned(rules.numbers_anywhere(name, given))
        elif isinstance(function, FunctionType) and mode.can_enter(function):  # it may move its tensors itself
            return claim(mode.entering(function, thread.ambient)(*args, **kwargs), place)
        else:
            function = dispatching.checked(function)
    if is_wrapper:  # DTensor and its like run Python beneath the call
        function = mode.entering(function, place.index)
    thread.computing_on = place.index
    return claim(run(name, place, function, args, kwargs), place)


def _likely_place(given: list[rules.Operand], tensor_count: int) -> Place | None:
    """Where the results of a call are, unless a rule says otherwise."""
    on_gpu = next((each.place for each in given if each.place.index != CPU), None)
    is_unknown = len(given) < tensor_count and thread.ambient is not None and all(each.is_scalar for each in given)
    if on_gpu is None and is_unknown:
        return Place(thread.ambient)  # type: ignore[arg-type]
    return on_gpu or (places.unpinned(given[0].place) if given else None)


def _has_own_torch_function(tensor: Any) -> bool:
    method = type(tensor).__torch_function__
    return getattr(method, "__func__", method) not in _INHERITED


def _hand_to_subclass(place: Place, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Its `__torch_function__` is the user's code, which must see the GPUs."""
    thread.handing_over = True
    try:
        with mode.reaching_python(place.index):
            return function(*args, **kwargs)
    finally:
        thread.handing_over = False


def handle_library_call(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A function or operator that is not torch's own. Its code must see the GPUs, and is checked as it runs."""
    given, tensors = rules.operands(args, kwargs), list(rules.tensors_in([*args, *kwargs.values()]))
    place = _likely_place(given, len(tensors))
    if place is None:
        return mode.entering(function, thread.ambient)(*args, **kwargs)
    thread.computing_on = place.index
    if torch._C._is_torch_function_enabled() and any(map(_has_own_torch_function, tensors)):
        return claim(function(*args, **kwargs), place)  # entering it would skip the subclass
    return claim(mode.entering(function, place.index)(*args, **kwargs), place)


def run(name: str, place: Place, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _any_autocast() and place.index != CPU:
        function = autocast.as_on_gpu(name, function)
    if randomness.draws(name):
        return randomness.call(place.index, function, args, kwargs)
    return function(*args, **kwargs)
