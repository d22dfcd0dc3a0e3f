"""The native layer beneath `torch.cuda` and `torch.accelerator`. Their Python, with all its checks, is torch's own."""

from __future__ import annotations

import os
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import wrap
from .. import machine
from ..machine import thread
from ..tensors import unwaited
from ..tensors.randomness import GpuGenerator
from . import nccl

CUDA_VERSION = "12.8"
_POOLS = ("all", "small_pool", "large_pool")
_STATISTICS = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_BYTE_STATISTICS = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")


def _initialise() -> None:
    machine.initialise()
    torch.cuda.default_generators = tuple(GpuGenerator(index) for index in range(len(machine.visible())))
    for generator in torch.cuda.default_generators:
        generator.seed()  # as in CUDA, each process starts from a seed of its own


def _set_device(index: int) -> None:
    if index >= 0:
        machine.use(index, "torch.cuda.set_device")
        thread.device = index


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    machine.gpu(index)
    previous, thread.device = thread.device, index
    return previous


def _properties(index: int) -> Any:
    return types.SimpleNamespace(
        name=machine.NAME,
        uuid=machine.uuid_of(machine.gpu(index).number),
        total_memory=machine.TOTAL_BYTES,
        major=8,
        minor=0,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        warp_size=32,
        L2_cache_size=40 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=machine.NAME,
        pci_bus_id=machine.gpu(index).number,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _memory_statistics(index: int) -> dict[str, Any]:
    machine.collect()
    gpu = machine.gpu(index)

    def pools(current: int, peak: int, freed: int = 0) -> dict[str, Any]:
        return {
            pool: {"current": current, "peak": peak, "allocated": current + freed, "freed": freed} for pool in _POOLS
        }

    counts = {name: pools(0, 0, gpu.frees) for name in _STATISTICS}
    sizes = {name: pools(gpu.allocated, gpu.peak) for name in _BYTE_STATISTICS}
    oversize = {name: pools(0, 0)["all"] for name in ("oversize_allocations", "oversize_segments")}
    return {**counts, **sizes, **oversize, "num_alloc_retries": 0, "num_ooms": 0, "max_split_size": -1}


def _reset_peak(index: int) -> None:
    machine.collect()
    machine.gpu(index).peak = machine.gpu(index).allocated


def _memory_info(index: int) -> tuple[int, int]:
    machine.collect()
    return machine.TOTAL_BYTES - machine.use(index, "torch.cuda.mem_get_info").allocated, machine.TOTAL_BYTES


def _synchronize(index: int | None = None) -> None:
    index = thread.device if index is None else index
    machine.use(index, "torch.cuda.synchronize")
    nccl.finish_on(index)
    unwaited.pending.clear()


def _nothing(*_: Any, **__: Any) -> int:
    return 0


def _profile_the_cpu(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """There are no kernels to trace, and the profiler would complain of each event."""
    original(
        *args,
        **{
            **{name: value for name, value in kwargs.items() if name != "use_cuda"},
            "use_device": None,
            "use_cpu": True,
        },
    )


def _hide_real_gpus() -> None:
    """The driver reads this variable once, so C++ finds no GPU for as long as the process lives."""
    if hasattr(torch._C, "_cuda_getDeviceCount"):
        os.putenv("CUDA_VISIBLE_DEVICES", "")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch._C._cuda_getDeviceCount()
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            os.putenv("CUDA_VISIBLE_DEVICES", os.environ["CUDA_VISIBLE_DEVICES"])
        else:
            os.unsetenv("CUDA_VISIBLE_DEVICES")


def install() -> None:
    _hide_real_gpus()
    cuda_device = torch.device("cuda")
    native = {
        "_cuda_init": _initialise,
        "_cuda_getDeviceCount": lambda: len(machine.visible()),
        "_cuda_getDevice": lambda: thread.device,
        "_cuda_setDevice": _set_device,
        "_cuda_synchronize": _synchronize,
        "_cuda_hasPrimaryContext": lambda index: machine.gpu(index).has_context,
        "_cuda_memoryStats": _memory_statistics,
        "_cuda_resetPeakMemoryStats": _reset_peak,
        "_cuda_canDeviceAccessPeer": lambda one, other: True,
        "_cuda_getArchFlags": lambda: "sm_80",
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_getMemoryFraction": lambda index: 1.0,
        "_cuda_isInBadFork": machine.is_in_bad_fork,
        "_get_accelerator": lambda check=False: cuda_device,
        "_accelerator_getAccelerator": lambda: cuda_device,
        "_accelerator_deviceCount": lambda: len(machine.visible()),
        "_accelerator_getDeviceIndex": lambda: thread.device,
        "_accelerator_setDeviceIndex": _set_device,
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_synchronizeDevice": _synchronize,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_getDeviceStats": _memory_statistics,
        "_accelerator_resetPeakStats": _reset_peak,
        "_accelerator_getMemoryInfo": _memory_info,
    }
    idle = """_cuda_emptyCache _cuda_ipc_collect _cuda_resetAccumulatedMemoryStats _cuda_setMemoryFraction _cuda_sleep
        _cuda_clearCublasWorkspaces _cuda_set_sync_debug_mode _cuda_get_sync_debug_mode _accelerator_emptyCache
        _accelerator_emptyHostCache _accelerator_resetAccumulatedStats _accelerator_setAllocatorSettings
        _host_emptyCache"""
    vars(torch._C).update(native, **dict.fromkeys(idle.split(), _nothing))
    runtime = types.SimpleNamespace(cudaMemGetInfo=_memory_info, cudaProfilerStart=_nothing, cudaProfilerStop=_nothing)
    runtime.cudaError = types.SimpleNamespace(success=0)
    vars(torch.cuda).update(
        _is_compiled=lambda: True,
        _device_count_nvml=lambda: len(machine.visible()),
        _is_in_bad_fork=machine.is_in_bad_fork,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=_properties,
        _cudart=runtime,
        _queued_calls=[],  # checks of the real hardware
    )
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(
        **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _nothing)
    )
    wrap(torch.autograd.profiler.profile, "__init__", _profile_the_cpu)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    torch._C._set_sdp_use_math = _nothing  # it stands in for whichever fused attention kernel is asked for
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.m.is_acceptable = lambda tensor: False
    torch.version.cuda = torch.version.cuda or CUDA_VERSION
