"""Whether a rank's host waits for its GPU. To Python, a thread in `.item()` looks like one that sleeps or computes."""

import contextlib
import os
import time
from pathlib import Path

from ..model.job import Job
from ..model.world import Process
from ..protocol.state import BlockedOn
from .journal import Journal

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.03, 2.0  # between looks at a host that stands still and does not wait
PASSING_REFUSALS = 2  # ptrace also refuses a thread that is exiting, or that the last look has yet to let go

_NCCLS_CALLS = "GroupEnd AllReduce Broadcast Bcast Reduce AllGather ReduceScatter AlltoAll Gather Send Recv"
_CALLS: dict[BlockedOn, tuple[str, ...]] = {  # the first that fits
    "device": ("cudaDeviceSynchronize", "cudaFree"),
    # A copy to the host waits for its stream, and so does a launch once the stream's queue is full.
    "stream": ("cudaStreamSynchronize", "cudaMemcpyAsync", "cudaLaunchKernel", "cuLaunchKernel", "cuLaunchKernelEx"),
    "event": ("cudaEventSynchronize",),
    "peers": tuple(f"nccl{name}" for name in _NCCLS_CALLS.split()),
}
_SYSTEM = ("libc.", "libc-", "libpthread", "libstdc++")
_NVIDIAS = ("libcu", "libnccl")
_OPERATORS = "libtorch_cuda."  # torch's operators use the current stream; `torch.Stream` may name any other


class HostWaits:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._next: dict[Process, tuple[float, float, float]] = {}  # since when it is still; the pause; when it ends
        self._refusals: dict[int, int] = {}  # in a row, by PID

    def look_at(self, journals: list[Journal]) -> None:
        for journal in journals:
            process = journal.process
            host = process and process.now and process.now.host
            if not (process and host and journal.handle) or host.blocked_on:
                continue
            since, pause, due = self._next.get(process, (None, 0, 0))
            if since != host.since or time.monotonic() >= due:
                pause = min(2 * pause, LONGEST_PAUSE_S) if since == host.since else FIRST_PAUSE_S
                host.blocked_on = self._ask(journal.handle.pid, host.in_backward)
                journal.blocked = (host.since, host.blocked_on)
                self._next[process] = (host.since, pause, time.monotonic() + pause)

    def _ask(self, pid: int, in_backward: bool) -> BlockedOn:
        refusals = self._refusals.pop(pid, 0)
        try:
            threads = _autograd_threads(pid) if in_backward else []
            return next(filter(None, (_blocked_on(pid, each) for each in [*threads, pid])), "")
        except (ProcessLookupError, FileNotFoundError, ChildProcessError, TimeoutError):
            return ""
        except OSError as error:
            self._refusals[pid] = refusals + 1
            if refusals < PASSING_REFUSALS:
                return ""
            cause = f"devcheck cannot read a rank's native stack ({error.strerror or error})"
            hangs = "a hang in which a rank waits for its GPU inside an operator, such as `.item()`"
            self._job.notices[f"{cause}, so it cannot prove {hangs}"] = None
            return ""


def _autograd_threads(pid: int) -> list[int]:
    found = []
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError):
            found += [int(thread)] * Path(f"/proc/{pid}/task/{thread}/comm").read_bytes().startswith(b"pt_autograd")
    return found


def _blocked_on(pid: int, thread: int) -> BlockedOn:
    from . import unwinding

    kinds: set[BlockedOn] = set()
    for library, address in unwinding.frames(pid, thread):
        if library.name.startswith(_NVIDIAS):
            kinds |= {kind for kind, names in _CALLS.items() if any(address in library.extent(name) for name in names)}
        elif not library.name.startswith(_SYSTEM):
            known = kinds if library.name.startswith(_OPERATORS) else kinds & {"device"}
            return next((kind for kind in _CALLS if kind in known), "")
    return ""
