"""How a process ends: its uncaught exception, or its exit."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import dis
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ....frameworks.ownership import LIBRARY, OWN
from ....protocol import environment
from ....protocol.processes import ChildRecord, CrashRecord, ExitRecord
from ... import enrolment, failures, hooks, monitor, stacks
from ...patching import after_import, before, wrap
from ...threads import process
from ...writing.journal import contained, journal

TEARDOWN_PAUSE_S = 0.02

_asked_exit: list[ExitRecord] = []  # the last call of `sys.exit`, unless the program has caught it
_outermost: list[FrameType] = []  # the main thread's first frame, once `sys.exit` has been called


def install() -> None:
    # This runs before the exit handlers, which may hang, and whatever `sys.excepthook` has become.
    threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]
    atexit.register(_exiting)
    before(sys, "exit", _remember_exit)
    before(os, "_exit", _exiting_at_once)
    for name in ("execv", "execve"):
        before(os, name, lambda *_, **__: journal.append() if journal.deferred else None)
    os.register_at_fork(after_in_child=_asked_exit.clear)
    after_import("multiprocessing.process", lambda module: wrap(module.BaseProcess, "_bootstrap", _bootstrap))
    # A rank may fail before it imports torch.
    if environment.rank_in(os.environ) is not None and not enrolment.is_child_of_multiprocessing():
        journal.open()


def _bootstrap(original: Callable[..., Any], child: Any, /, *args: Any, **kwargs: Any) -> Any:
    contained(_watch_child)(child)
    return original(child, *args, **kwargs)


def _watch_child(child: Any) -> None:
    target = getattr(child, "_target", None)
    module = getattr(target, "__module__", None) or ""
    if "torch" not in sys.modules or module.startswith(("torch.utils.data", "multiprocessing", "concurrent")):
        return
    enrolment.enrol()
    journal.write(ChildRecord(child._args[1] if module == "torch.multiprocessing.spawn" else None, child._parent_pid))
    wrap(child, "run", _run_child)


def _run_child(original: Callable[[], None]) -> None:
    try:
        original()
        _asked_exit.clear()
    except SystemExit as leaving:
        if leaving.code and isinstance(leaving.__context__, Exception):
            record_crash(leaving.__context__)
        raise
    except Exception as error:
        record_crash(error)
        raise


@contained
def record_crash(error: BaseException) -> None:
    if journal.is_open:
        journal.write(CrashRecord(failures.describe(error, is_fatal=True), time.monotonic()))


@contained
def _main_thread_ended() -> None:
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and debuggers set these too, for exceptions that never reached the top.
    if isinstance(error, Exception) and trace is not None and trace.tb_frame.f_back is None:
        record_crash(error)
    # If the outermost frame has returned, no `sys.exit` went through it.
    if _outermost and dis.opname[_outermost[0].f_code.co_code[_outermost[0].f_lasti]].startswith("RETURN_"):
        _asked_exit.clear()
    _outermost.clear()


def _remember_exit(status: Any = None, /) -> None:
    if journal.is_open and threading.current_thread() is threading.main_thread():
        _outermost[:] = list(stacks.walk(sys._getframe(1)))[-1:]
        number = status if isinstance(status, int) else int(status is not None)
        _asked_exit[:] = [ExitRecord(0, number, stacks.user_stack(), failures.describe_in_flight() if status else None)]


def _exiting_at_once(status: int) -> None:
    caller = next(frame for frame in stacks.walk(sys._getframe()) if stacks.owner(frame) != OWN)
    if stacks.owner(caller) != LIBRARY:  # multiprocessing ends every forked child this way
        _remember_exit(status)
    _asked_exit[:] = [dataclasses.replace(next(iter(_asked_exit), ExitRecord(0)), status=status)]
    _record_exit()


@contained
def _exiting() -> None:
    _record_exit()
    if process.operations:
        # A gloo thread that frees its last tensor needs the GIL, and aborts if Python has begun to finalise.
        time.sleep(TEARDOWN_PAUSE_S)


def _record_exit() -> None:
    for finish in (*hooks.exiting, monitor.stop, *hooks.monitor_stopped):
        with contextlib.suppress(RuntimeError):  # a peer has gone, which the records show
            finish()
    if journal.is_open:
        if monitor.is_running():
            enrolment.record_versions()
        asked = next(iter(_asked_exit), ExitRecord(0))
        journal.write(dataclasses.replace(asked, time=time.monotonic(), steps=process.steps, forwards=process.forwards))
