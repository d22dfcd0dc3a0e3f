"""The processes of a job: devcheck's descendants, less those that were there before it began."""

import contextlib
import ctypes
import os
import re
import shlex
import signal
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from ..agent import identity
from .journals import is_alive

AGENT = Path(__file__).resolve().parents[1] / "agent"
_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_S = 10  # a process inside a driver may outlast SIGKILL


def agent_environment(records: Path, virtual_gpus: int | None, environment: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(AGENT / "boot"), environment.get("PYTHONPATH")]))
    return {
        **environment,
        "PYTHONPATH": path,
        "DEVCHECK_RECORDS": str(records),
        "DEVCHECK_SYSTEM": identity.system(),
        "DEVCHECK_VIRTUAL_GPUS": str(virtual_gpus or ""),
    }


class Tree:
    def __init__(self) -> None:
        # Orphans now become devcheck's children, so no process of the job can slip away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._self = psutil.Process()
        self.bystanders = set(self._self.children())
        self.statuses: dict[int, int] = {}
        self._observed: set[psutil.Process] = set()

    def reap(self) -> dict[int, int]:
        """The exit statuses of children that have ended since the last call."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if not os.WIFSTOPPED(child[1]):  # a thread whose native stack is being read
                    ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        self.statuses.update(ended)
        return ended

    def processes(self) -> list[psutil.Process]:
        everyone = self._self.children(recursive=True)  # parents before their children
        outside = {each.pid for each in self.bystanders & set(everyone)}
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                if process.ppid() in outside:
                    outside.add(process.pid)
        return [each for each in everyone if each.pid not in outside and is_alive(each)]

    def without_agent(self) -> list[psutil.Process]:
        """Processes that have loaded torch, and not the agent."""
        found = []
        for process in self.processes():
            if process not in self._observed:
                with contextlib.suppress(OSError):
                    listing = Path(f"/proc/{process.pid}/maps")
                    maps = listing.read_bytes()
                    if b"libtorch_python" in maps and b"/agent/startup.py" in maps:
                        self._observed.add(process)
                    # The list of a process that exits breaks off at any line, and is empty from then on.
                    elif b"libtorch_python" in maps and b"libtorch_python" in listing.read_bytes():
                        found.append(process)
        return found

    def kill_all(self) -> None:
        deadline = time.monotonic() + _KILL_WAIT_S
        while (left := self.processes()) and time.monotonic() < deadline:
            kill(left)
            time.sleep(0.01)
        self.reap()


def descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def ancestors(process: psutil.Process) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return set(process.parents())
    return set()


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Stopped first, so that none lives to print the fallout of another's death."""
    processes = list(processes)
    send(processes, signal.SIGSTOP)
    send(processes, signal.SIGKILL)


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


def may_become_a_rank(process: psutil.Process) -> bool:
    """A Python, or a shell's child that has yet to become one."""
    with contextlib.suppress(psutil.Error):
        return runs_python(process) or time.time() - process.create_time() < 2
    return False
