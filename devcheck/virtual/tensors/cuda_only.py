"""Forms of torch's own calls that work on CUDA and not on the CPU, put in terms that the CPU has."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..machine import CPU
from . import limits, mode, operations, places, rules
from .mode import Handler

_BATCH_AND_HEADS = (0, 1)


def _product(name: str) -> Handler:
    """With `out_dtype`, narrow inputs are multiplied into a wider result."""
    usual = operations.handler_for(name)

    def handle(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if "out_dtype" not in kwargs and not (args and type(args[-1]) is torch.dtype):
            return usual(function, args, kwargs)
        if all(each.place.index == CPU for each in rules.operands(args, kwargs)):
            return usual(function, args, kwargs)
        dtype = kwargs.get("out_dtype") or args[-1]
        with mode.switched(True), torch.autocast("cuda", enabled=False):
            widened = [each.to(dtype) for each in args if isinstance(each, torch.Tensor)]
            others = {key: value for key, value in kwargs.items() if key != "out_dtype"}
            others.update({key: value.to(dtype) for key, value in others.items() if key in ("input", "mat1", "mat2")})
            return getattr(torch, name)(*widened, **others)

    return handle


_attend = operations.handler_for("scaled_dot_product_attention")


def _attention(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """DTensor has sharding rules only for CUDA's kernels: each rank attends with its own samples and heads."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(args[0] if args else kwargs.get("query"), module.DTensor):
        return _attend(function, args, kwargs)
    given = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)), **kwargs}
    query = given["query"]
    if places.index_of(query) == CPU or query.dim() != 4:
        return _attend(function, args, kwargs)
    if any(each.is_shard(2) for each in query.placements):
        limits.refuse("attention on a sharded sequence (context parallelism)")
    whole = module.Replicate()
    layout = [each if any(map(each.is_shard, _BATCH_AND_HEADS)) else whole for each in query.placements]

    def own_part(tensor: Any) -> Any:
        if not isinstance(tensor, module.DTensor):
            return tensor
        tensor = tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]
        is_broadcast = [each.is_shard() and tensor.size(each.dim) == 1 < query.size(each.dim) for each in layout]
        wanted = [whole if broadcast else each for each, broadcast in zip(layout, is_broadcast)]
        gradient = [module.Partial() if broadcast else each for each, broadcast in zip(layout, is_broadcast)]
        return tensor.redistribute(placements=wanted).to_local(grad_placements=gradient)

    with mode.switched(True):
        result = function(**{name: own_part(value) for name, value in given.items()}).contiguous()
        shape = torch.Size([*query.shape[:-1], result.size(-1)])
        stride = torch.empty(shape, device="meta").stride()
        return module.DTensor.from_local(result, query.device_mesh, layout, shape=shape, stride=stride)


HANDLERS: dict[str, Handler] = {
    **{name: _product(name) for name in ("mm", "bmm", "addmm", "baddbmm")},
    "scaled_dot_product_attention": _attention,
}
