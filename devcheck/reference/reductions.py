"""The mean, sum, min or max of the values at one leaf."""

import functools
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
    return torch.from_numpy(np.array(value))


def reduce_values(values: list[Any], weights: list[float] | None, op: Operation, path: str) -> Any:
    """The result is a tensor if any value is one, on the device of the first. Empty values count for nothing."""
    if all(isinstance(value, str) and value == values[0] for value in values):
        return values[0]
    pairs = list(zip([_as_tensor(value, path) for value in values], weights or [1.0] * len(values), strict=True))
    pairs = [pair for pair in pairs if pair[0].numel()] or pairs[:1]
    if len(shapes := dict.fromkeys(tuple(tensor.shape) for tensor, _ in pairs)) > 1:
        raise ValueError(f"{path} has the shapes {' and '.join(map(str, shapes))}")
    given = [value for value in values if isinstance(value, Tensor)]
    device = given[0].device if given else torch.device("cpu")
    # A Python float among float32 tensors does not widen the result.
    dtypes = [value.dtype for value in given if value.numel() and value.is_floating_point()] or [
        t.dtype for t, _ in pairs
    ]
    dtype = functools.reduce(torch.promote_types, dtypes + [t.dtype for t, _ in pairs if t.is_complex()])
    stacked = torch.stack([tensor.to(device) for tensor, _ in pairs])
    if op in ("min", "max"):
        result = (stacked.amin(0) if op == "min" else stacked.amax(0)).to(dtype)
    elif op == "sum" and not (dtype.is_floating_point or dtype.is_complex):
        result = stacked.sum(0).to(torch.int64 if dtype is torch.bool else dtype)
    else:
        wide = stacked.to(torch.promote_types(stacked.dtype, torch.float64))
        shares = torch.tensor([weight for _, weight in pairs], dtype=torch.float64, device=device)
        if op == "mean":
            wide = wide * (shares / shares.sum()).view(-1, *[1] * (wide.ndim - 1))
        exact = dtype.is_floating_point or dtype.is_complex
        result = wide.sum(0).to(dtype if exact else torch.get_default_dtype() if given else torch.float64)
    if given:
        return result
    return result.numpy()[()] if any(isinstance(value, np.ndarray | np.generic) for value in values) else result.item()
