"""The calls that are no ordinary operations: what a tensor says of itself, and what needs the host."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from ..machine import CPU
from . import (
    autograd,
    batch_norm,
    cuda_only,
    legacy_types,
    limits,
    mode,
    operations,
    places,
    rules,
    transfers,
    unwaited,
)
from .mode import Handler, untouched
from .places import Place, Tensor

# These neither make a tensor nor depend on a device.
UNTOUCHED = """size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point
    is_complex is_signed is_inference is_conj is_neg item tolist __len__ __bool__ __int__ __float__ __index__ __hash__
    data_ptr untyped_storage storage requires_grad_ retain_grad backward register_post_accumulate_grad_hook
    __reduce_ex__ __setstate__ __dir__ _set_grad_enabled _record_function_enter_new _record_function_exit""".split()

_NATIVE = ("aten", "prim", "profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def _numpy(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    place = places.of(args[0])
    if place is None or place.index == CPU:
        return function(*args, **kwargs)
    if kwargs.get("force"):
        return function(args[0].clone(), **kwargs)
    message = f"can't convert {place.device} device type tensor to numpy. "
    message += "Use Tensor.cpu() to copy the tensor to host memory first."
    raise rules.refusal(TypeError, message, *rules.operands(args[:1], {}))


def _host_only(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if places.index_of(args[0]) != CPU:
        message = f"{function.__name__} is only implemented on CPU tensors"
        raise rules.refusal(TypeError, message, *rules.operands(args[:1], {}))
    return function(*args, **kwargs)


def _pack(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`_pack_padded_sequence` and its inverse: lengths are on the CPU, going in and coming out."""
    if places.index_of(args[1]) != CPU:
        found = f"1D {transfers.device_of(args[1])} Long tensor"
        message = f"'lengths' argument should be a 1D CPU int64 tensor, but got {found}"
        raise rules.refusal(RuntimeError, message, *rules.operands(args[1:2], {}))
    data, lengths = function(*args, **kwargs)
    return places.claim(data, places.seen(args[0]) or Place(places.index_of(args[0]))), places.claim(
        lengths, Place(CPU)
    )


def _text(function: Any, args: tuple, kwargs: dict[str, Any]) -> str:
    tensor = args[0]
    formats_a_number = len(args) > 1 and (args[1] or (tensor.dim() == 0 and type(tensor) is Tensor))
    if formats_a_number or type(tensor) not in places.PLAIN or places.index_of(tensor) == CPU:
        return function(*args, **kwargs)
    with mode.reaching_python(places.index_of(tensor)):
        return torch._tensor_str._str(tensor, **kwargs)


def _draw_own_shard(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """DTensor draws each shard at an offset of its own, then moves every rank's generator on alike."""
    start, end, operation, *operands = args
    generator = torch.cuda.default_generators[places.index_of(next(rules.tensors_in(operands)))]
    offset = generator.get_offset()
    generator.set_offset(offset + start)
    try:
        return operations.handler_for(transfers.name_of(operation))(operation, tuple(operands), kwargs)
    finally:
        generator.set_offset(offset + end)


_copy_plainly = operations.handler_for("copy_")


def _copy(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    non_blocking = bool(args[2] if len(args) > 2 else kwargs.get("non_blocking"))
    if (non_blocking or unwaited.pending) and len(args) > 1 and all(type(each) in places.PLAIN for each in args[:2]):
        target, source = map(places.index_of, args[:2])
        if target != source and CPU in (target, source):
            return unwaited.across(target, non_blocking, lambda: _copy_plainly(function, args, kwargs))
    return _copy_plainly(function, args, kwargs)


def _share_memory(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return function(*args) if places.index_of(args[0]) == CPU else args[0]


def _is_cpu(function: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    return places.index_of(args[0]) == CPU and function(*args)


CALLS: dict[str, Handler] = {
    **dict.fromkeys(UNTOUCHED, untouched),
    **batch_norm.HANDLERS,
    **cuda_only.HANDLERS,
    "to": transfers.to,
    "copy_": _copy,
    "cuda": transfers.cuda,
    "cpu": transfers.cpu,
    "type": legacy_types.convert,
    "type_as": transfers.type_as,
    "pin_memory": transfers.pin_memory,
    "is_pinned": transfers.is_pinned,
    "_parse_to": transfers.parse_to,
    "device": transfers.make_device,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor", "arange", "full"), transfers.create),
    **dict.fromkeys(("zeros", "ones", "empty", "eye", "linspace", "logspace", "scalar_tensor"), transfers.create),
    **dict.fromkeys(("rand", "randn", "randint", "randperm", "sparse_coo_tensor"), transfers.create),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    **dict.fromkeys(("apply_", "map_", "map2_"), _host_only),
    **dict.fromkeys(("_pack_padded_sequence", "_pad_packed_sequence"), _pack),
    **dict.fromkeys(("__repr__", "__format__"), _text),
    "__dlpack__": limits.share_with_other_library,
    "get_device": lambda function, args, kwargs: places.index_of(args[0]),
    "run_dtensor_rng_op": _draw_own_shard,
    "share_memory_": _share_memory,
    "register_hook": autograd.register_hook,
    "grad": autograd.grad,
}
GETTERS: dict[str, Handler] = {
    "device": lambda function, args, kwargs: transfers.device_of(args[0]),
    "is_cuda": lambda function, args, kwargs: places.index_of(args[0]) != CPU,
    "is_cpu": _is_cpu,
    "grad": autograd.get_grad,
    "_grad": autograd.get_grad,
}


def handler_for(function: Any) -> Handler:
    name = transfers.name_of(function)
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        setters = {"grad": autograd.set_grad} if name == "__set__" else {}
        return (GETTERS if name == "__get__" else setters).get(attribute, untouched)
    if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
        return untouched  # the backend's rules apply, where the collective is issued
    is_operator = isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    if is_operator and name in ("to", "device", "tensor", "as_tensor", "type", "grad"):
        return operations.handler_for(name)
    if name != "run_dtensor_rng_op" and _is_from_a_library(function):
        return operations.handle_library_call
    return CALLS.get(name) or operations.handler_for(name)


def _is_from_a_library(function: Any) -> bool:
    """Or it is an operator of torch's that runs the user's functions, such as `flex_attention`."""
    if isinstance(function, torch._ops.OperatorBase):
        return function.namespace not in _NATIVE
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0] not in _NATIVE
    return isinstance(function, FunctionType) and str(function.__module__).partition(".")[0] != "torch"
