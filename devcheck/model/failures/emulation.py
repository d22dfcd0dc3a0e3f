"""Errors that are about the lack of real GPUs, and not about the script."""

import re

from ...protocol.processes import FaultRecord
from ...protocol.values import Failure
from ..job import Job

_NO_CUDA = (
    r"not compiled with CUDA|no NVIDIA driver|not linked with support for cuda|from the 'CUDA' backend|libcuda\w*\.so"
    r"|CUDA driver version is insufficient|has no attribute '_(cuda|nccl)_|Cannot access accelerator device"
    r"|without ATen_cuda library|dummy base class"
)
_TOO_FEW_GPUS = re.compile(
    _NO_CUDA + r"|No CUDA GPUs|doesn't have NCCL built in|only supported with GPUs|No supported gpu backend"
    r"|CUDAAccelerator`? can not run|invalid device ordinal|You requested gpu|deserialize object on a? ?CUDA device"
    r"|no accelerator support|compilation's accelerator support|cuda\.is_available\(\)"
)
# On virtual GPUs these mean that a call has reached code which needs the real thing.
_BEYOND_EMULATION = re.compile(
    _NO_CUDA + r"|CUDA_HOME|pin_memory=True requires|active drivers"
    r"|does not (implement|support) \w*[cC]oalesc|NVML|No backend for the parent process group|AVG with Gloo"
    r"|<_?devcheck\.virtual\.|(ProcessGroupGloo|GpuGenerator)' object has no attribute|Backend gloo does not support"
    r"|No module named '(triton|flash_attn|apex|xformers|bitsandbytes|cupy|pycuda|transformer_engine|\w+_cuda)\b"
)
_NOT_CUDA = re.compile(r"must be a CUDA tensor|is_cuda\(\) to be true")


def lacks_gpu(failure: Failure) -> bool:
    last_lines = "\n".join(failure.traceback.splitlines()[-3:])
    return bool(_TOO_FEW_GPUS.search(f"{failure.message}\n{last_lines}"))


def limit_in(failure: Failure | None) -> str:
    """What virtual GPUs could not run, if that is why this error was raised."""
    for text, origin in failure.chain if failure else ():
        if "VirtualGpuLimit: " in text and origin != "program":
            return text.rpartition("virtual GPUs cannot run ")[2].partition("\n")[0][:200]
        # To Python a virtual GPU's tensor is a CUDA tensor, so a check there fails only for one that is on the CPU.
        if (origin != "program" and _BEYOND_EMULATION.search(text)) or (origin == "native" and _NOT_CUDA.search(text)):
            return f"code that needs a real GPU ({text.partition(chr(10))[0][:200]})"
    return ""


def is_unemulated(job: Job) -> bool:
    """Virtual GPUs could not be set up, so whatever the job does is fallout."""
    return job.setting.virtual and any(fault.record.where == "_watch_torch" for fault in job.events(FaultRecord))
