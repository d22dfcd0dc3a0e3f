"""Triton's kernels run in Triton's own interpreter, one program after another."""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import after_import, wrap
from ...agent.writing.journal import journal
from ...protocol.processes import NoticeRecord
from ..cuda import graphs
from ..machine import CPU, thread
from ..tensors import limits, mode, places
from . import triton_math

_ADVICE = {
    "liger_kernel": "set `use_liger_kernel=False`",
    "flash_attn": 'set `attn_implementation="sdpa"`',
}
_interpreting = threading.RLock()  # the interpreter patches `triton.language` while a kernel runs


@functools.cache
def _say_once() -> None:
    journal.write(NoticeRecord("Triton's kernels ran in its interpreter, as they do on virtual GPUs"))


def _launch(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name in executor.arg_names}  # the rest tune the compiler
    for at, value in enumerate([*args, *kwargs.values()]):
        place = places.of(value) if isinstance(value, torch.Tensor) else None
        if place and place.index == CPU and not place.pinned and value.numel():
            raise ValueError(f"Pointer argument (at {at}) cannot be accessed from Triton (cpu tensor?)")
    _say_once()
    return graphs.record_launch(functools.partial(_interpret, original, executor), args, kwargs)


def _interpret(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        with _interpreting, mode.switched(False), sys.modules["numpy"].errstate(all="ignore"):
            return original(executor, *args, **kwargs)
    except sys.modules["triton.runtime.errors"].InterpreterError as error:
        # The interpreter lacks much that the compiler has, so its errors say nothing sure about the kernel.
        library, cause = executor.fn.__module__.partition(".")[0], str(error.__cause__ or error).partition("\n")[0]
        owner = "the script" if library == "__main__" else library
        advice = _ADVICE.get(library, "use the plain PyTorch path in its place")
        limits.refuse(f"the Triton kernel `{executor.fn.__name__}` of {owner}; {advice} ({cause})")


def _in_place(original: Callable[..., Any], executor: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The data is on the host already. Copies would also break pointers that a kernel reads from a tensor."""
    return args, kwargs


def _serve_interpreter(interpreter: Any) -> None:
    wrap(interpreter.GridExecutor, "__call__", _launch)
    wrap(interpreter.GridExecutor, "_init_args_hst", _in_place)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    triton_math.add_bfloat16(interpreter)


def _properties(index: int) -> dict[str, int]:
    gpu = torch.cuda.get_device_properties(index)
    return {
        "max_shared_mem": 163 << 10,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "multiprocessor_count": gpu.multi_processor_count,
        "warpSize": gpu.warp_size,
    }


def _serve(triton: Any) -> None:
    target = sys.modules["triton.backends.compiler"].GPUTarget("cuda", 80, 32)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: thread.device,
        get_current_stream=lambda index=None: torch.cuda.current_stream(index).cuda_stream,
        get_active_torch_device=lambda: torch.device("cuda", thread.device),
        get_device_interface=lambda: torch.cuda,
        get_device_capability=torch.cuda.get_device_capability,
        get_benchmarker=lambda: triton.testing.do_bench,
        get_empty_cache_for_benchmark=lambda: None,
        clear_cache=lambda cache: None,
        utils=types.SimpleNamespace(get_device_properties=_properties),
    )
    triton.runtime.driver.set_active(driver)
    triton.runtime.Autotuner._bench = lambda *_, **__: [0.0] * 3  # so it takes the first configuration
    triton.runtime.Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()


def install() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    after_import("triton.runtime.interpreter", _serve_interpreter)
    after_import("triton", _serve)
    for name in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        after_import(name, triton_math.add_libdevice)
