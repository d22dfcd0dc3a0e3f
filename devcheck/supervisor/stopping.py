"""Ends a job's processes, in an order that lets each save what it can."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import psutil

from ..sources.journals import Journals
from ..sources.processes import Lineage, group_of, is_alive, is_named
from .tree import Tree, send

_NCCL_MEMORY = re.compile(r" (/dev/shm/nccl-\w+)$", re.MULTILINE)


class Stopper:
    def __init__(self, tree: Tree, journals: Journals, grace_s: float) -> None:
        self._tree, self._journals, self._grace_s = tree, journals, grace_s
        self._kill_at: float | None = None
        self._killed_at: dict[psutil.Process, float] = {}  # unless they have ended by then
        self._signalled: set[psutil.Process] = set()
        self._deferred: dict[psutil.Process, set[psutil.Process]] = {}  # each gets the signal once those have gone
        self._number: int = signal.SIGTERM

    def kill_stuck(self, stuck: set[psutil.Process], with_launchers: bool) -> None:
        """A stuck rank cannot run a handler, and its launcher would only print the fallout. Its children can."""
        send(stuck, signal.SIGSTOP)
        descendants = Lineage(self._tree.processes()).below
        launchers = self._journals.living(lambda each: with_launchers and each.role.runs_torch and each.world is None)
        doomed = stuck | {each for each in launchers if descendants([each]) & stuck}
        ranks = self._journals.living(lambda each: each.world is not None) - stuck
        send(doomed, signal.SIGSTOP)
        shared_memory = _nccl_memory(stuck)
        self._send(descendants(stuck) - doomed - ranks - descendants(ranks), signal.SIGTERM)
        send(doomed, signal.SIGKILL)
        for path in shared_memory:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def end_ranks(self, ranks: set[psutil.Process]) -> None:
        """Those of a stuck job that are not stuck themselves, while the command goes on."""
        self._send(ranks, signal.SIGTERM)
        self._killed_at |= dict.fromkeys(ranks, time.monotonic() + self._grace_s)

    def ask_to_end(self, number: int, through_launchers: bool, by_group: bool = False) -> None:
        """Each process gets the signal once: a second one would interrupt the checkpoint that the first began."""
        self._number, self._kill_at = number, time.monotonic() + self._grace_s
        everyone, ranks = (
            set(self._tree.processes()),
            self._journals.living(lambda each: each.assigned_rank is not None),
        )
        descendants = Lineage(everyone).below
        launchers = self._journals.living(lambda each: each.role.is_launcher) if through_launchers else set()
        with_torch = self._journals.living(lambda each: each.role.runs_torch)
        # A launcher signals its ranks, and a process past its last line is flushing files.
        spared = descendants(launchers) | self._journals.living(lambda each: each.ending.exit is not None)
        if by_group:
            self._signalled |= {each for each in everyone if group_of(each) == os.getpgrp()}
        # A rank ends its own workers. Those that it leaves get the signal then.
        for owner in ranks or with_torch:
            self._deferred |= {each: {owner} for each in descendants([owner]) - ranks - with_torch}
        # `mp.spawn`'s ranks are interrupted when their parent dies.
        for parent in with_torch - ranks - launchers - spared:
            self._deferred[parent] = descendants([parent]) & ranks
        self._send(everyone - spared - self._deferred.keys(), number)
        send(everyone, signal.SIGCONT)
        self.poll()

    def _send(self, processes: set[psutil.Process], number: int) -> None:
        # torch's manager of shared memory deletes what is left once its clients have gone, and then exits.
        send({each for each in processes - self._signalled if not is_named(each, "torch_shm_manag")}, number)
        self._signalled |= processes

    def kill_now(self) -> None:
        self._kill_at = 0

    def poll(self) -> None:
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._tree.kill_all()
        for rank in [rank for rank, deadline in self._killed_at.items() if time.monotonic() >= deadline]:
            send([rank], signal.SIGKILL)
            del self._killed_at[rank]
        due = {each for each, others in self._deferred.items() if not any(map(is_alive, others))}
        self._deferred = {each: others for each, others in self._deferred.items() if each not in due}
        self._send(due, self._number)


def _nccl_memory(ranks: set[psutil.Process]) -> set[str]:
    """NCCL deletes such a file once the peer has mapped it, which a stuck peer never does."""
    found: set[str] = set()
    for rank in ranks if any(Path("/dev/shm").glob("nccl-*")) else ():
        with contextlib.suppress(OSError):
            found.update(_NCCL_MEMORY.findall(Path(f"/proc/{rank.pid}/maps").read_text(errors="replace")))
    return found
