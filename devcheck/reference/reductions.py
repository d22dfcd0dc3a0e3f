"""The mean, sum, min or max of the values at one leaf."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

Operation = Literal["mean", "sum", "min", "max"]


def require_known(operations: Sequence[Any]) -> Operation:
    if len(set(operations)) > 1:
        raise ValueError(f"op is {list(operations)}")
    if operations[0] not in get_args(Operation):
        raise ValueError(f"op is {operations[0]!r}, which is none of {', '.join(get_args(Operation))}")
    return operations[0]


def _as_tensor(value: Any, path: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, numbers.Number | np.ndarray | np.generic):
        raise ValueError(f"{path} is a {type(value).__name__}, and not a number")
    try:
        return torch.from_numpy(np.array(value))
    except TypeError:
        raise ValueError(f"{path} fits no dtype of torch's: pass Python ints or floats on every rank") from None


def reduce_values(values: list[Any], weights: list[float] | None, op: Operation, path: str) -> Any:
    """The result is a tensor if any value is one, on the device of the first. Empty values count for nothing."""
    if all(isinstance(value, str) and value == values[0] for value in values):
        return values[0]
    if all(type(value) is int for value in values) and op != "mean":
        return sum(values) if op == "sum" else min(values) if op == "min" else max(values)
    if all(type(value) in (int, float) for value in values):
        values = [float(value) for value in values]  # an int may be too large for a tensor
    pairs = list(zip([_as_tensor(value, path) for value in values], weights or [1.0] * len(values), strict=True))
    pairs = [pair for pair in pairs if pair[0].numel()] or pairs[:1]
    if len(shapes := dict.fromkeys(tuple(tensor.shape) for tensor, _ in pairs)) > 1:
        raise ValueError(f"{path} has the shapes {' and '.join(map(str, shapes))}")
    given = [value for value in values if isinstance(value, Tensor)]
    device = given[0].device if given else torch.device("cpu")
    tensors = [tensor.to(device) for tensor, _ in pairs]
    # A Python float among float32 tensors does not widen the result.
    floats = [value.dtype for value in given if value.numel() and value.is_floating_point()]
    dtype = _promoted([*floats, *(each.dtype for each in tensors if not floats or each.is_complex())])
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if is_whole and op != "mean":
        result = _reduce_integers(tensors, op, path)
        result = result if op == "sum" else result.to(dtype)
    else:
        wide = _reduce_floats(tensors, [weight for _, weight in pairs], op)
        result = narrowed(wide, dtype if not is_whole else torch.get_default_dtype() if given else torch.float64)
    if given:
        return result
    return result.numpy()[()] if any(isinstance(value, np.ndarray | np.generic) for value in values) else result.item()


def _promoted(dtypes: list[torch.dtype]) -> torch.dtype:
    if len(set(dtypes)) > 1:  # torch promotes no unsigned type but uint8
        dtypes = [torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype for dtype in dtypes]
    return functools.reduce(torch.promote_types, dtypes)


def _reduce_integers(tensors: list[Tensor], op: Operation, path: str) -> Tensor:
    """In int64, as `torch.sum` does."""
    stacked = torch.stack([tensor.to(torch.int64) for tensor in tensors])
    result = stacked.sum(0) if op == "sum" else stacked.amin(0) if op == "min" else stacked.amax(0)
    wrapped = any(tensor.dtype is torch.uint64 and (stacked[at] < 0).any() for at, tensor in enumerate(tensors))
    if op == "sum" and not wrapped and any(tensor.element_size() == 8 for tensor in tensors):
        # A sum that wrapped is off by a multiple of 2**64, which is far more than float64's rounding.
        wrapped = bool(((stacked.sum(0, dtype=torch.float64) - result).abs() > 2.0**62).any())
    if wrapped:
        raise ValueError(f"{path} does not fit int64: pass Python ints, which have no limit, or float64")
    return result


def _reduce_floats(tensors: list[Tensor], weights: list[float], op: Operation) -> Tensor:
    """In float64. Each is widened before they meet, or an integer would be rounded to a half first."""
    wide = torch.complex128 if any(tensor.is_complex() for tensor in tensors) else torch.float64
    is_uniform = len({tensor.dtype for tensor in tensors}) == 1
    stacked = torch.stack(tensors if is_uniform else [tensor.to(wide) for tensor in tensors]).to(wide)
    if op in ("min", "max"):
        return stacked.amin(0) if op == "min" else stacked.amax(0)
    if op == "mean":
        total = math.fsum(weights)
        shares = torch.tensor([weight / total for weight in weights], dtype=torch.float64, device=stacked.device)
        stacked = stacked * shares.view(-1, *[1] * (stacked.ndim - 1))
    return stacked.sum(0)


def narrowed(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """`wide` in `dtype`, unless that is an integer type or float16 and too small for it."""
    result = wide.to(dtype)
    if dtype is torch.float16:
        return wide.float() if (result.isinf() & wide.isfinite()).any() else result
    return result if dtype.is_floating_point or dtype.is_complex or torch.equal(result.to(wide.dtype), wide) else wide
