"""The processes of a job."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from ..protocol import environment, identity
from ..sources.processes import descendants, is_alive

BOOT = Path(__file__).resolve().parents[1] / "boot"
_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_S = 10  # a process inside a driver may outlast SIGKILL


def agent_environment(records: Path, virtual_gpus: int | None, variables: Mapping[str, str]) -> dict[str, str]:
    return {
        **variables,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), variables.get("PYTHONPATH")])),
        environment.RECORDS: str(records),
        environment.SYSTEM: identity.system(),
        environment.VIRTUAL_GPUS: str(virtual_gpus or ""),
    }


class Tree:
    """The roots, and what has been seen to descend from them. It leaves the other children of its process alone."""

    def __init__(self) -> None:
        self.roots: list[int] = []  # children of this process
        self.statuses: dict[int, int] = {}
        self._members: set[psutil.Process] = set()
        self._observed: set[psutil.Process] = set()

    def add_root(self, pid: int) -> None:
        self.roots.append(pid)
        with contextlib.suppress(psutil.Error):
            self.include([psutil.Process(pid)])

    def include(self, processes: Iterable[psutil.Process]) -> None:
        """These stay members when their parents have gone."""
        self._members.update(processes)

    def reap(self) -> dict[int, int]:
        """The exit statuses of children that have ended since the last call."""
        # A stopped one is a thread whose native stack is being read.
        ended = {pid: os.waitstatus_to_exitcode(status) for pid, status in self._wait() if not os.WIFSTOPPED(status)}
        self.statuses.update(ended)
        return ended

    def _wait(self) -> list[tuple[int, int]]:
        children = [os.waitpid(root, os.WNOHANG) for root in self.roots if root not in self.statuses]
        return [each for each in children if each[0]]

    @property
    def status(self) -> int | None:
        """The first failing root's, as a shell would give it, once all have ended."""
        if any(root not in self.statuses for root in self.roots):
            return None
        status = next(filter(None, map(self.statuses.get, self.roots)), 0)
        return 128 - status if status < 0 else status

    def processes(self) -> list[psutil.Process]:
        self._members = set(filter(is_alive, self._members | descendants(self._members)))
        return list(self._members)

    def without_agent(self) -> list[psutil.Process]:
        """Processes that have loaded torch, and not the agent."""
        found = []
        for process in self.processes():
            if process not in self._observed:
                with contextlib.suppress(OSError):
                    listing = Path(f"/proc/{process.pid}/maps")
                    maps = listing.read_bytes()
                    if b"libtorch_python" in maps and b"/devcheck/startup.py" in maps:
                        self._observed.add(process)
                    # The list of a process that exits breaks off at any line, and is empty from then on.
                    elif b"libtorch_python" in maps and b"libtorch_python" in listing.read_bytes():
                        found.append(process)
        return found

    def kill_all(self) -> None:
        deadline = time.monotonic() + _KILL_WAIT_S
        while (left := self.processes()) and time.monotonic() < deadline:
            # Stopped first, so that none lives to print the fallout of another's death.
            send(left, signal.SIGSTOP)
            send(left, signal.SIGKILL)
            time.sleep(0.01)
        self.reap()


class RunnersTree(Tree):
    """A test runner that has started this process to watch it."""

    def __init__(self, runner: psutil.Process) -> None:
        super().__init__()
        self.roots.append(runner.pid)
        self.include([runner])

    def _wait(self) -> list[tuple[int, int]]:
        return []

    def processes(self) -> list[psutil.Process]:
        return [each for each in super().processes() if each.pid != os.getpid()]


class WholeTree(Tree):
    """For a process that is devcheck's own: all that it starts from now on, however that tries to slip away."""

    def __init__(self) -> None:
        super().__init__()
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become its children
        self._self = psutil.Process()
        self.bystanders = set(self._self.children())

    def include(self, processes: Iterable[psutil.Process]) -> None:
        """They are its descendants anyway."""

    def _wait(self) -> list[tuple[int, int]]:
        children = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                children.append(child)
        return children

    def processes(self) -> list[psutil.Process]:
        everyone = self._self.children(recursive=True)  # parents before their children
        outside = {each.pid for each in self.bystanders & set(everyone)}
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                if process.ppid() in outside:
                    outside.add(process.pid)
        return [each for each in everyone if each.pid not in outside and is_alive(each)]


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
