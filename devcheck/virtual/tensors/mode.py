"""The torch function mode that makes the GPUs visible, kept at the bottom of every thread's stack of modes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.utils._device
from torch.overrides import TorchFunctionMode

from ...agent.patching import hide_own_frames, wrap
from ..machine import CPU, thread
from . import places, rules, unwaited

Handler = Callable[[Any, tuple, dict], Any]

MOST_HANDLERS = 20_000

_handlers: dict[Any, Handler] = {}
_pending = unwaited.pending
_NO_KEYWORDS: dict[str, Any] = {}
_redispatch: Any = getattr(torch.overrides, "redispatch_function", None)  # older releases of torch lack it


def untouched(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class VirtualGpus(TorchFunctionMode):
    handler_for: Callable[[Any], Handler]
    check_error: Callable[[Exception, tuple], None]

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        handler = _handlers.get(function)
        if handler is None:
            if len(_handlers) > MOST_HANDLERS:
                _handlers.clear()
            handler = _handlers[function] = self.handler_for(function)
        try:
            if _pending:
                return unwaited.watching(handler, function, args, kwargs or _NO_KEYWORDS)
            return handler(function, args, kwargs or _NO_KEYWORDS)
        except Exception as error:
            hide_own_frames(error)
            if handler is not untouched:
                self.check_error(error, args)
            raise


MODE = VirtualGpus()


def _stack() -> list[Any]:
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


def _set_at_bottom(present: bool) -> None:
    others = [mode for mode in _stack() if mode is not MODE]
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in [MODE] * present + others:
        torch._C._push_on_torch_function_stack(mode)


def is_on() -> bool:
    """torch takes the mode off while it handles a call, so Python beneath that call sees only the CPU."""
    return MODE in _stack()


@contextlib.contextmanager
def switched(on: bool) -> Iterator[None]:
    was_on = is_on()
    if was_on != on:
        _set_at_bottom(on)
    try:
        yield
    finally:
        if was_on != on:
            _set_at_bottom(was_on)


@contextlib.contextmanager
def reaching_python(index: int | None) -> Iterator[None]:
    """Around C++ that calls back into Python, with tensors of its own making that belong on this device."""
    outer, thread.ambient = thread.ambient, index
    try:
        with switched(True):
            yield
    finally:
        thread.ambient = outer


def can_enter(function: Any) -> bool:
    """A method of Tensor that calls its C++ namesake would come back here for ever."""
    return _redispatch is not None and not (thread.entered and function is thread.entered[-1])


def entering(function: Any, index: int | None) -> Callable[..., Any]:
    """`function`, as the mode was given it, made to run with the GPUs visible to whatever Python it reaches."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_possible = can_enter(function)
        outer, thread.entered = thread.entered, (*thread.entered, function)
        try:
            with reaching_python(index), switched(is_possible):
                return _redispatch(function, (), args, kwargs) if is_possible else function(*args, **kwargs)
        finally:
            thread.entered = outer

    return call


def _beneath_default_device(original: Callable[..., Any], /, *args: Any) -> Any:
    """torch puts the mode of the default device at the bottom, where its `cuda` would reach C++."""
    with switched(False):
        return original(*args)


def _start_thread(original: Callable[..., None], started: threading.Thread) -> None:
    with switched(True):
        original(started)


def _call_script(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs in C++, unchecked: its results go where its inputs are."""
    given = rules.operands(args, kwargs)
    place = next((each.place for each in given if each.place.index != CPU), None)
    result = original(script, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        return places.claim(result, place) if place else result


def _from_numpy(original: Callable[..., Any], array: Any) -> Any:
    tensor = original(array)  # which asks no mode
    with torch._C.DisableTorchFunction():
        return places.put(tensor, places.here(CPU, "torch.from_numpy"))


def _make_wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A subclass that wraps a GPU tensor passes on that tensor's device, and asks no mode."""
    with torch._C.DisableTorchFunction():
        args = tuple(_real(each) if isinstance(each, torch.device) else each for each in args)
        kwargs = {**kwargs, "device": _real(kwargs["device"])} if kwargs.get("device") is not None else kwargs
    return original(*args, **kwargs)


def _real(device: Any) -> Any:
    return device if places.parse(device) is None else places.CPU_DEVICE


def install(handler_for: Callable[[Any], Handler], check_error: Callable[[Exception, tuple], None]) -> None:
    MODE.handler_for, MODE.check_error = handler_for, check_error
    wrap(torch.utils._device.DeviceContext, "__enter__", _beneath_default_device)
    wrap(torch.utils._device.DeviceContext, "__exit__", _beneath_default_device)
    wrap(threading.Thread, "_bootstrap_inner", _start_thread)
    wrap(torch._C.ScriptFunction, "__call__", _call_script)
    wrap(torch._C.ScriptMethod, "__call__", _call_script)
    wrap(torch, "from_numpy", _from_numpy)
    torch.Tensor._make_wrapper_subclass = staticmethod(partial(_make_wrapper, torch.Tensor._make_wrapper_subclass))
    _set_at_bottom(True)
