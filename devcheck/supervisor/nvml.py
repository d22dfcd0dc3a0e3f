"""Asks the driver, through NVML, which processes are on each GPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from ..diagnosis.occupancy import Gpu, Occupant, Survey, visible_uuids
from . import tree

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def survey() -> Survey:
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
    for gpu in found.gpus:
        for occupant in gpu.processes:
            _identify(occupant, gpu, found)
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
    gpu.processes = [Occupant(each.pid, each.usedGpuMemory) for each in running or [] if each.usedGpuMemory != 0]
    if any(each.used_bytes is None for each in gpu.processes):
        unknowns.append(f"cannot tell how much memory each process holds on GPU {number}")
    return gpu


def _identify(occupant: Occupant, gpu: Gpu, found: Survey) -> None:
    try:
        process = psutil.Process(occupant.pid)
        occupant.command, environment = tree.command_line(process), process.environ()
    except (psutil.Error, ValueError) as error:
        why = (
            "it is another user's" if isinstance(error, psutil.AccessDenied) else "in a container, PIDs are the host's"
        )
        found.unknowns.append(f"cannot tell which rank PID {occupant.pid} on GPU {gpu.number} is: {why}")
        return
    occupant.rank, occupant.local_rank, occupant.job = seat_of(process, environment)
    occupant.visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    occupant.visible_uuids = visible_uuids(occupant.visible_devices, by_bus, found.gpus)


def seat_of(process: psutil.Process, environment: dict[str, str]) -> tuple[int | None, int | None, str]:
    """The rank, the local rank and the job of a process, from what its launcher told it."""

    def number(*names: str) -> int | None:
        return next((int(environment[name]) for name in names if environment.get(name, "").isdecimal()), None)

    local = number("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
    rank = number("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    if rank is None:  # Lightning's rank 0 starts the others, and learns of its own rank only then
        with contextlib.suppress(psutil.Error):
            for child in process.children():
                if child.environ().get("LOCAL_RANK") == "1" and "RANK" not in child.environ():
                    return 0, 0, seat_of(child, child.environ())[2]
    job = ":".join(environment.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"))
    return rank, local, job
