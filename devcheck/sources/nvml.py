"""Asks the driver, through NVML, which processes are on each GPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from ..model.gpus import Gpu, GpuProcess, Survey, visible_uuids
from .processes import command_line, told_place

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def survey(identify: bool = True) -> Survey:
    """`identify` also asks each process for its command and its rank."""
    found = Survey()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in _NO_DRIVER:
            found.unknowns.append(f"cannot tell which GPUs there are: NVML says {error}")
        return found

    def ask(what: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except pynvml.NVMLError as error:
            found.unknowns.append(f"cannot tell {what}: NVML says {error}")
            return None

    found.driver = ask("the driver's version", pynvml.nvmlSystemGetDriverVersion) or "unknown"
    for number in range(ask("how many GPUs there are", pynvml.nvmlDeviceGetCount) or 0):
        handle = ask(f"anything of GPU {number}", pynvml.nvmlDeviceGetHandleByIndex, number)
        found.gpus.append(Gpu(number) if handle is None else _read_gpu(number, handle, ask, found.unknowns))
    for gpu in found.gpus if identify else ():
        for gpu_process in gpu.processes:
            _identify(gpu_process, gpu, found)
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
    return found


def _read_gpu(number: int, handle: Any, ask: Callable[..., Any], unknowns: list[str]) -> Gpu:
    gpu = Gpu(number)
    gpu.uuid = ask(f"the UUID of GPU {number}", pynvml.nvmlDeviceGetUUID, handle) or ""
    gpu.name = ask(f"the name of GPU {number}", pynvml.nvmlDeviceGetName, handle) or ""
    if memory := ask(f"the memory of GPU {number}", pynvml.nvmlDeviceGetMemoryInfo, handle):
        gpu.total_bytes, gpu.used_bytes = memory.total, memory.used
    with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no MIG
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            unknowns.append(f"cannot tell who is on which instance of GPU {number}, which MIG divides")
            return gpu
    running = ask(f"which processes are on GPU {number}", pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    # Some drivers list every process on every GPU that it has opened, with no memory: that is no context.
    gpu.processes = [GpuProcess(each.pid, each.usedGpuMemory) for each in running or [] if each.usedGpuMemory != 0]
    if any(each.used_bytes is None for each in gpu.processes):
        unknowns.append(f"cannot tell how much memory each process holds on GPU {number}")
    return gpu


def _identify(gpu_process: GpuProcess, gpu: Gpu, found: Survey) -> None:
    try:
        process = psutil.Process(gpu_process.pid)
        gpu_process.command, variables, place = command_line(process), process.environ(), told_place(process)
    except (psutil.Error, ValueError) as error:
        why = (
            "it is another user's" if isinstance(error, psutil.AccessDenied) else "in a container, PIDs are the host's"
        )
        found.unknowns.append(f"cannot tell which rank PID {gpu_process.pid} on GPU {gpu.number} is: {why}")
        return
    gpu_process.rank, gpu_process.local_rank, gpu_process.job = place
    gpu_process.visible_devices = variables.get("CUDA_VISIBLE_DEVICES")
    by_bus = variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    gpu_process.visible_uuids = visible_uuids(gpu_process.visible_devices, by_bus, found.gpus)
