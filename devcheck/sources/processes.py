"""What the system says of a process. One that has gone, or is another user's, gives an empty answer."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

import psutil

from ..protocol import environment, identity
from ..protocol.processes import ProcessRecord


def handle_of(header: ProcessRecord) -> psutil.Process | None:
    """Only for the very process that wrote these records: its PID may be another's by now."""
    with contextlib.suppress(psutil.Error):
        if header.pid and header.identity:
            handle = psutil.Process(header.pid)
            return handle if identity.of_process(header.pid) == header.identity else None
    return None


def is_running(header: ProcessRecord) -> bool:
    """As `is_alive`, at a third of the cost."""
    return bool(header.pid and header.identity) and identity.of_process(header.pid or 0, True) == header.identity


def is_alive(handle: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(
            handle and handle.is_running() and (handle.status() != psutil.STATUS_ZOMBIE or handle.num_threads() > 1)
        )
    return False


def descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda each: each.pid):  # parents first, as a rule
        with contextlib.suppress(psutil.Error):
            found.update(() if process in found else process.children(recursive=True))
    return found


class Lineage:
    """Who descends from whom among a few processes. Each call of `descendants` goes through all of the node's."""

    def __init__(self, processes: Iterable[psutil.Process]) -> None:
        self._children: dict[int, list[psutil.Process]] = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._children.setdefault(process.ppid(), []).append(process)

    def below(self, parents: Iterable[psutil.Process]) -> set[psutil.Process]:
        found: set[psutil.Process] = set()
        while parents := {child for each in parents for child in self._children.get(each.pid, ())} - found:
            found.update(parents)
        return found


def ancestors(process: psutil.Process) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return set(process.parents())
    return set()


def has_signal(process: psutil.Process, kind: str, number: int) -> bool:
    """`kind` is a set in /proc/PID/status: `SigCgt` for the signals that it handles, `ShdPnd` for pending ones."""
    with contextlib.suppress(OSError):
        mask = re.search(rf"{kind}:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(errors="replace"))
        return bool(mask and int(mask[1], 16) >> (number - 1) & 1)
    return False


def is_named(process: psutil.Process, start: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name().startswith(start)
    return False


def command_line(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return shlex.join(process.cmdline())[:200]
    return f"pid {process.pid}"


def group_of(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid)
    return None


def runs_python(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "python" in os.path.basename(process.exe())
    return False


def told_place(process: psutil.Process) -> tuple[int | None, int | None, str]:
    """The rank, the local rank and the job of a process, from what its launcher told it. Raises psutil's errors."""
    variables = process.environ()
    rank = environment.rank_in(variables, by_scheduler=True)
    if rank is None:  # a rank 0 that starts the others, as Lightning's does, learns of its own rank only then
        with contextlib.suppress(psutil.Error):
            for child in process.children():
                if child.environ().get("LOCAL_RANK") == "1" and "RANK" not in child.environ():
                    return 0, 0, told_place(child)[2]
    job = ":".join(variables.get(name, "") for name in ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"))
    return rank, environment.local_rank_in(variables), job
