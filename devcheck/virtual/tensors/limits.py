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
from ..machine import CPU
from . import places, rules

_NO_CPU_KERNEL = re.compile(
    r"with arguments from the '\w*CPU' backend|not implemented for '(Half|BFloat16|ComplexHalf|Float8\w*)'"
    r"|only supports? (CUDA|cuda)|must be a CUDA"
)


class VirtualGpuLimit(RuntimeError):
    pass


def refuse(what: str) -> NoReturn:
    raise VirtualGpuLimit(f"devcheck's virtual GPUs cannot run {what}")


def _refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what)


def check_missing_kernel(error: Exception, args: tuple) -> None:
    lacks_kernel = isinstance(error, RuntimeError) and _NO_CPU_KERNEL.search(str(error))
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
    if any(each.place.index != CPU for each in rules.operands([t], {})):
        refuse("`torch.export` or another tracer on GPU tensors")
    return original(converter, fake_mode, t, *args, **kwargs)


def share_with_other_library(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if places.index_of(args[0]) != CPU:
        refuse("DLPack on a GPU tensor")
    return function(*args, **kwargs)


def install() -> None:
    # Transformers would download CUDA kernels for a model on a GPU. Without them it uses torch's own operators.
    os.environ["USE_HUB_KERNELS"] = "0"
    for module in (torch.cuda, torch.cuda.graphs):
        module.make_graphed_callables = module.graph_pool_handle = _refusing("CUDA graphs")
    for graph in (torch.cuda.CUDAGraph, torch.cuda.graph, getattr(torch.accelerator, "Graph", torch.cuda.graph)):
        graph.__new__ = _refusing("CUDA graphs")
    wrap(torch, "compile", _compile_eagerly)
    wrap(torch._subclasses.fake_tensor.FakeTensorConverter, "from_real_tensor", _make_fake)
    after_import("torch.utils.cpp_extension", _guard_extensions)
    after_import(
        "triton.runtime.jit", lambda jit: setattr(jit.KernelInterface, "__getitem__", _refusing("a Triton kernel"))
    )
