"""What cannot be emulated. It ends the job with an error that is reported as devcheck's, not the script's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch._subclasses.fake_tensor

from ...agent.patching import after_import, wrap
from ...agent.writing.journal import journal
from ...protocol.processes import NoticeRecord
from ..machine import CPU, thread
from . import mode, places, rules

_NO_CPU_KERNEL = re.compile(
    r"with arguments from the '\w*CPU' backend|not implemented for '(Half|BFloat16|ComplexHalf|Float8\w*)'"
    r"|only supports? (CUDA|cuda)|must be a CUDA|(_for_cpu|mkldnn)\w*\.default does not have a sharding"
    r"|(not (yet )?(implemented|supported|available)|(does not|n't) support)[^.\n]* (on|for|with) (the )?CPU"
)


class VirtualGpuLimit(RuntimeError):
    pass


def refuse(what: str) -> NoReturn:
    raise VirtualGpuLimit(f"devcheck's virtual GPUs cannot run {what}")


def refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what)


def check_missing_kernel(error: Exception, args: tuple) -> None:
    lacks_kernel = (
        isinstance(error, RuntimeError) and not isinstance(error, VirtualGpuLimit) and _NO_CPU_KERNEL.search(str(error))
    )
    if lacks_kernel and any(each.place.index != CPU for each in rules.operands(args, {})):
        refuse(f"an operator that has no CPU kernel ({str(error).partition('. ')[0]})")


def _compile_eagerly(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result is still torch's wrapper, so `_orig_mod` and the keys of a checkpoint are as on a GPU."""
    journal.write(NoticeRecord("`torch.compile` ran eagerly, as it does on virtual GPUs"))
    torch.compiler.set_stance("force_eager")
    return original(*args, **{**kwargs, "backend": "eager", "mode": None, "options": None})


def _build_extension(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    sources = args[1] if len(args) > 1 else kwargs.get("sources", ())
    names = [sources] if isinstance(sources, str) else list(sources)
    inline = original.__name__ == "load_inline" and (kwargs.get("cuda_sources") or any(args[2:3]))
    if inline or kwargs.get("with_cuda") or any(str(name).endswith((".cu", ".cuh")) for name in names):
        refuse("a custom CUDA extension")
    return original(*args, **kwargs)


def _guard_extensions(module: Any) -> None:
    wrap(module, "load", _build_extension)
    wrap(module, "load_inline", _build_extension)


def _make_fake(original: Callable[..., Any], converter: Any, fake_mode: Any, t: Any, *args: Any, **kwargs: Any) -> Any:
    """A fake tensor would tell C++ that it is on a GPU, and autograd would abort."""
    # An operator such as `flex_attention` traces only to derive gradients, for which devices do not matter.
    is_for_gradients = any(isinstance(each, torch._ops.HigherOrderOperator) for each in thread.entered)
    if not is_for_gradients and any(each.place.index != CPU for each in rules.operands([t], {})):
        refuse("`torch.export` or another tracer on GPU tensors")
    with mode.switched(False):
        return original(converter, fake_mode, t, *args, **kwargs)


def share_with_other_library(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if places.index_of(args[0]) != CPU:
        refuse("DLPack on a GPU tensor")
    return function(*args, **kwargs)


def install() -> None:
    # Transformers would download CUDA kernels for a model on a GPU. Without them it uses torch's own operators.
    os.environ["USE_HUB_KERNELS"] = "0"
    torch._C._cuda_jiterator_compile_and_launch_kernel = refusing("a kernel of `torch.cuda.jiterator`")
    wrap(torch, "compile", _compile_eagerly)
    wrap(torch._subclasses.fake_tensor.FakeTensorConverter, "from_real_tensor", _make_fake)
    after_import("torch.utils.cpp_extension", _guard_extensions)
