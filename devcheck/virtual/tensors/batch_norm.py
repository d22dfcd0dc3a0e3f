"""SyncBatchNorm's operators, which torch has only for CUDA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operations


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (input.dim() - 2))


def _accumulating(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_accumulating(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    present = counts > 0
    means, variances, counts = means[present], invstds[present].pow(-2) - eps, counts[present].to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variance = ((variances + (means - mean).square()) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.data.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(input: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, eps: float) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _per_channel(mean, input)) * _per_channel(scale, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *_: bool
) -> tuple[Tensor, ...]:
    total = _accumulating(gradient).sum(_all_but_channels(input))
    centred = (gradient * (input - _per_channel(mean, input))).sum(_all_but_channels(input))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Any,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count, scale = counts.sum(), invstd if weight is None else invstd * weight
    projection = (input - _per_channel(mean, input)) * _per_channel(invstd.square() * centred / count, input)
    return ((gradient - _per_channel(total / count, input) - projection) * _per_channel(scale, input)).to(input.dtype)


def _handler(kernel: Callable[..., Any]) -> operations.Handler:
    checked = operations.handler_for(kernel.__name__)
    return lambda function, args, kwargs: checked(kernel, args, kwargs)


_KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
HANDLERS = {kernel.__name__: _handler(kernel) for kernel in _KERNELS}
