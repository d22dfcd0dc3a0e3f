"""CUDA's autocast, served by the CPU's. The user's own CPU autocast does not reach tensors on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# CUDA runs these in float32, and the CPU's autocast does not.
FLOAT32 = set(
    """acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm layer_norm log log10 log1p log2
    log_softmax logsumexp norm vector_norm linalg_vector_norm normalize pdist pow __pow__ __rpow__ __rdiv__ __rtruediv__
    reciprocal renorm rsqrt sinh softmax softmin softplus sum tan""".split()
)
# cuDNN runs these wholly in the narrow type. The CPU's autocast would ask for a kernel that few processors have.
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Combine the sigmoid and the "
    "loss with torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss."
)


def _widened(value: Any) -> Any:
    narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def _narrowed(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_narrowed(each) for each in value]
    is_wide = isinstance(value, torch.Tensor) and value.dtype is torch.float32
    return value.to(torch.get_autocast_dtype("cuda")) if is_wide else value


def as_on_gpu(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        enabled = torch.is_autocast_enabled("cuda")
        if enabled and name == "binary_cross_entropy":
            raise RuntimeError(UNSAFE)
        if enabled and name in FLOAT32 and kwargs.get("dtype") is None and kwargs.get("out") is None:
            args, kwargs = tuple(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
        if enabled and name in RECURRENT:
            args, enabled = tuple(map(_narrowed, args)), False
        own = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        _set_cpu_autocast(enabled, torch.get_autocast_dtype("cuda"))
        try:
            return function(*args, **kwargs)
        finally:
            _set_cpu_autocast(*own)

    return call


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)
