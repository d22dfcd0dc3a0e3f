"""Gradients come from C++ without a tag. Each gets its tensor's device at the point where Python can see it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from ...agent.patching import wrap
from ..machine import CPU, thread
from . import limits, mode, places, rules
from .places import Place, Tensor


def _placed(gradient: Any, place: Place | None) -> Any:
    if not isinstance(gradient, Tensor) or place is None:
        return gradient
    current = places.of(gradient)
    if current is None:
        return places.put(gradient, place)
    # A transfer is a clone, whose backward hands the very same gradient to the other device.
    with torch._C.DisableTorchFunction():
        return gradient if current.index == place.index else places.put(gradient.clone(), place)


def get_grad(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    gradient = function(*args)
    if gradient is not None:
        place = places.seen(args[0])
        try:
            current = torch._C.TensorBase.untyped_storage(gradient).__dict__.get("_place")
        except (RuntimeError, NotImplementedError):
            current = None
        if place is not None and (current is None or current.index != place.index):
            places.put(gradient, place)
    return gradient


def set_grad(function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    given = rules.operands(args, {}) if args[1] is not None else []
    if len(given) == 2 and given[0].place.index != given[1].place.index:
        owner, gradient = (f"'{each.place.device}'" for each in given)
        message = f"attempting to assign a gradient located on device {gradient} to a tensor located on device {owner}"
        raise rules.refusal(RuntimeError, message, *given)
    function(*args)


def grad(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`torch.autograd.grad`, which hands its inputs over as a tuple."""
    gradients = function(*args, **kwargs)
    inputs = [places.seen(each) if isinstance(each, Tensor) else None for each in args[1]]
    return tuple(map(_placed, gradients, inputs)) if isinstance(gradients, tuple) else gradients


def register_hook(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    tensor, hook = [*args, *kwargs.values()]
    place = places.seen(tensor)

    @functools.wraps(hook)
    def placing(gradient: Any) -> Any:
        return hook(_placed(gradient, place))

    return function(tensor, placing)


def _check_given_gradients(outputs: Any, gradients: Any) -> None:
    """The engine moves only a gradient without dimensions. Those that torch fills in come here without a tag."""
    for at, pair in enumerate(zip(outputs, gradients)):
        given = [rules.Operand(each, place, at) for each in rules.tensors_in(pair) if (place := places.of(each))]
        if len(given) == 2 and given[0].place.index != given[1].place.index and not given[1].is_scalar:
            message = f"expected device {given[0].place.device} but got {given[1].place.device}"
            raise rules.refusal(RuntimeError, f"invalid gradient at index {at} - {message}", *given)


def _run_backward(original: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        _check_given_gradients(outputs, args[0] if args else ())
        index = next((each.place.index for each in rules.operands(outputs, {}) if each.place.index != CPU), None)
    # A loss on the CPU may still come from a model on a GPU.
    with mode.reaching_python(index if index is not None else thread.device if torch.cuda.is_initialized() else CPU):
        try:
            return original(outputs, *args, **kwargs)
        except Exception as error:
            if index is not None:
                limits.check_missing_kernel(error, outputs)
            raise


_torchs_apply = inspect.getattr_static(torch.autograd.Function, "apply")  # written in Python or in C++, by release


def _apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
    result = _torchs_apply.__get__(None, function)(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    place_of = places.seen if mode.is_on() else places.of  # beneath a call, results get their tags afterwards
    with torch._C.DisableTorchFunction():
        node = next((each.grad_fn for each in outputs if isinstance(each, Tensor) and each.grad_fn), None)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node._output_places = [place_of(each) if isinstance(each, Tensor) else None for each in outputs]
    return result


def _backward(original: Callable[..., Any], node: Any, /, *gradients: Any) -> Any:
    output_places = getattr(node, "_output_places", ())
    same_length = len(output_places) == len(gradients)
    return original(node, *(map(_placed, gradients, output_places) if same_length else gradients))


def _group_by_device_and_dtype(lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
    groups: dict[Any, Any] = {}
    with torch._C.DisableTorchFunction():
        for at, first in enumerate(lists[0]):
            place = places.seen(first)
            key = (place.device if place else first.device, first.dtype)
            grouped, indices = groups.get(key) or groups.setdefault(key, ([[] for _ in lists], []))
            for target, source in zip(grouped, lists):
                if source:
                    target.append(source[at])
            if with_indices:
                indices.append(at)
    return groups


def _push_hooks(original: Callable[..., None], pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    """A tensor is packed beneath the operation that saves it, and that may be one of its untagged results."""

    @functools.wraps(pack)
    def pack_on_gpu(tensor: Any) -> Any:
        with mode.reaching_python(thread.computing_on):
            with torch._C.DisableTorchFunction():
                places.claim(tensor, Place(thread.computing_on))
            return pack(tensor)

    # A checkpoint's own hook keeps nothing of the tensor.
    original(pack if getattr(pack, "__module__", "") == "torch.utils.checkpoint" else pack_on_gpu, unpack)


def _as_it_is_on_the_cpu(describe: Callable[[Any], Any], tensor: Any) -> Any:
    with mode.switched(False):
        return describe(tensor)


def install() -> None:
    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    torch.autograd.Function.apply = classmethod(_apply)
    wrap(torch.autograd.function.BackwardCFunction, "apply", _backward)
    wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_hooks)
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = functools.partial(_as_it_is_on_the_cpu, checks["default"])
    torch._C._group_tensors_by_device_and_dtype = _group_by_device_and_dtype
