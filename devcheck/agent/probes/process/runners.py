"""A test runner or a notebook's kernel outlives a stuck job. When devcheck ends that job's ranks, it gets an error."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ....frameworks.ownership import USER
from ....frameworks.registry import FRAMEWORKS
from ....protocol import environment
from ....protocol.processes import RunnerRecord
from ... import hooks, stacks
from ...patching import after_import, before, wrap
from ...threads import process
from ...writing.journal import journal

PATIENCE_S = 0.7  # for it to notice by itself that the ranks have gone
_WAITING = ("threading", "multiprocessing", "concurrent", "queue", "selectors")


class _Releasing:
    def __init__(self) -> None:
        import signal

        self._pid, self._signal, self._requests = os.getpid(), signal.SIGRTMIN + 7, 0
        self._position: object = None
        self._due: float | None = None
        signal.signal(self._signal, self._interrupt)

    def tick(self) -> None:
        if os.getpid() != self._pid:
            return
        top = stacks.of_threads().get(threading.main_thread().ident or 0)
        test = environment.test_in(os.environ)  # one test after another may wait below the same line of the user's
        users = (each for each in stacks.walk(top) if stacks.owner(each) == USER)
        position = next(((test, id(each), each.f_lasti) for each in users), None)
        if (requests := journal.release_requests()) != self._requests:
            self._requests, self._due = requests, time.monotonic() + PATIENCE_S
            if process.stream_sequences:  # NCCL never notices that a peer has gone
                _thread.start_new_thread(_abort_groups, ())
        if position is None or position != self._position:
            self._position, self._due = position, None
        elif top and self._due and time.monotonic() > self._due and stacks.module_of(top).startswith(_WAITING):
            import signal

            self._due = None  # it waits for a pool's results, say
            signal.pthread_kill(threading.main_thread().ident or 0, self._signal)

    def _interrupt(self, *_: Any) -> None:
        raise RuntimeError("devcheck has ended the stuck ranks that this call was waiting for")

    def spare(self, original: Callable[..., None], observer: Any) -> None:
        """Lightning kills its first process when another has died."""
        if not self._requests and not os.environ.get(environment.RUNNER):
            original(observer)


def _abort_groups() -> None:
    with contextlib.suppress(Exception):  # it has none
        sys.modules["torch.distributed.distributed_c10d"]._abort_process_group()


def install() -> None:
    if environment.rank_in(os.environ) is None:  # or it is one of the job's ranks, which Lightning has started
        for module, function in (runner for framework in FRAMEWORKS for runner in framework.runners):
            after_import(module, functools.partial(_watch_start, function))


def _watch_start(function: str, module: Any) -> None:
    """Many programs import these and never run them."""
    owner, _, name = function.rpartition(".")
    before(getattr(module, owner), name, lambda *_, **__: _become_runner())


@functools.cache
def _become_runner() -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    journal.write(RunnerRecord())
    releasing = _Releasing()
    hooks.tick.append(releasing.tick)
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(
            f"{package}.strategies.launchers.subprocess_script",
            lambda module: wrap(getattr(module, "_ChildProcessObserver", None), "_terminate_all", releasing.spare),
        )
