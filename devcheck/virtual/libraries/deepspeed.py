"""DeepSpeed compiles its optimizers with CUDA's compiler. Its Adam is served by torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import after_import, wrap
from ..tensors import limits

_ADVICE = {
    "fused_lamb": '"optimizer": {"type": "Adam"}',
    "fused_lion": '"optimizer": {"type": "Adam"}',
    "transformer_inference": '"replace_with_kernel_inject": false',
    "async_io": '"device": "cpu" in place of "nvme"',
    "quantizer": '"zero_quantized_weights": false',
}


def _adam(lists: list[list[Any]], step: int, decoupled: bool, corrects_bias: bool, **settings: float) -> None:
    """`lists` has the gradients, the parameters and both moments. Narrow types are updated in float32."""
    with torch._C.DisableTorchFunction(), torch.no_grad():
        wide = [[each.float().contiguous() for each in tensors] for tensors in lists]
        steps = [torch.tensor(float(step if corrects_bias else "inf")) for _ in lists[0]]
        update = torch._fused_adamw_ if decoupled else torch._fused_adam_
        update(wide[1], wide[0], wide[2], wide[3], [], steps, **settings, amsgrad=False, maximize=False)
        for tensors, updated in zip(lists[1:], wide[1:]):
            torch._foreach_copy_(tensors, updated)


class _FusedAdam:
    @staticmethod
    def multi_tensor_adam(chunk_size: int, skip: Any, lists: list[list[Any]], *values: Any) -> None:
        lr, beta1, beta2, eps, step, decoupled, corrects_bias, weight_decay = values
        _adam(
            lists, step, decoupled, corrects_bias, lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay
        )


class _CpuAdam:
    def __init__(self) -> None:
        self._is_decoupled: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *values: Any) -> None:
        self._is_decoupled[optimizer] = values[5]

    def destroy_adam(self, optimizer: int) -> None:
        self._is_decoupled.pop(optimizer, None)

    def adam_update(self, optimizer: int, step: int, *values: Any) -> None:
        *numbers, corrects_bias, parameter, gradient, first, second = values
        settings = dict(zip(("lr", "beta1", "beta2", "eps", "weight_decay"), numbers))
        lists = [[gradient], [parameter], [first], [second]]
        _adam(lists, step, self._is_decoupled[optimizer], corrects_bias, **settings)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_supported"):  # DeepSpeed asks before it takes a quicker way
            return lambda: False
        return limits.refusing(f'DeepSpeed\'s kernel `cpu_adam.{name}`; leave out "offload_optimizer"')


_SERVED: dict[str, Any] = {"fused_adam": _FusedAdam(), "cpu_adam": _CpuAdam()}


def _load(original: Callable[..., Any], builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if builder.name in _SERVED:
        return _SERVED[builder.name]
    if builder.name in _ADVICE or any(kind.__name__ == "CUDAOpBuilder" for kind in type(builder).__mro__):
        advice = f"set {_ADVICE[builder.name]}" if builder.name in _ADVICE else "leave out the feature that uses it"
        limits.refuse(f"DeepSpeed's kernel `{builder.name}`; in DeepSpeed's configuration, {advice}")
    return original(builder, *args, **kwargs)


def _serve(builders: Any) -> None:
    wrap(builders.OpBuilder, "load", _load)
    builders.installed_cuda_version = lambda *_, **__: tuple(map(int, torch.version.cuda.split(".")[:2]))


def install() -> None:
    after_import("deepspeed.ops.op_builder.builder", _serve)
