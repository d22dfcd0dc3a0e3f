"""Programs for torch's CUDA build over the stand-in, whose kernels compute nothing."""

import dataclasses
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version
from programs import Program

LIBRARY = Path(sys.prefix, "standin/libcuda.so.1")
GPUS = 4
# From torch 2.15 on, `nccl` is a new engine, and each group connects as it is made.
IS_NCCL2 = Version(version("torch")).release >= (2, 15)

HELPERS = """
import ctypes
def kernel(seconds):
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL(None).standin_work(stream, int(1000 * seconds))
def ones(size=4):
    return torch.ones(size, device="cuda")
"""
# Object collectives work out their buffers' sizes on the GPU. Here the host does that for them.
SIZES_ON_THE_HOST = """
def on_the_host(function):
    def run(first, *others, **options):
        parts = first if isinstance(first, (list, tuple)) else [first]
        if options or not parts[0].is_cuda or parts[0].is_floating_point():
            return function(first, *others, **options)
        moved = [each.cpu() if isinstance(each, torch.Tensor) else each for each in [*parts, *others]]
        return function(moved[: len(parts)] if parts is first else moved[0], *moved[len(parts) :]).cuda()
    return run
torch.sum, torch.cat = on_the_host(torch.sum), on_the_host(torch.cat)
for name in ("__add__", "__radd__", "__gt__"):
    setattr(torch.Tensor, name, on_the_host(getattr(torch.Tensor, name)))
"""


def nccl(body, *expected, joining="", groups=0, **options):
    """`joining` is more arguments for `init_process_group`. The `groups` are connected, as is the default one."""
    start = f"""
        torch.cuda.set_device(rank)
        dist.init_process_group({joining or "'nccl'"})
        groups = [dist.new_group() for _ in range({groups})]
        [dist.barrier(each) for each in [None, *groups]]
    """
    body = HELPERS + textwrap.dedent(start) + textwrap.dedent(body) + "\ntorch.cuda.synchronize()\n"
    return Program(body, *expected, backend=None, gpus=True, deadline=30, **options)


def moved_to_nccl(program):
    """A program that was written for gloo, with its tensors on the GPU."""
    body = textwrap.dedent(program.body).replace('accelerator="cpu"', 'accelerator="gpu"')
    default = "" if "pytorch_lightning" in body else "torch.set_default_device(rank)\n"
    body = SIZES_ON_THE_HOST + default + body + "\ntorch.cuda.synchronize()\n"
    return dataclasses.replace(program, body=body, backend=program.backend and "nccl", gpus=True, deadline=30)
