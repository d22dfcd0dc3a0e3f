"""How a process starts and ends: its seat, its uncaught exception, its exit and its children's."""

from __future__ import annotations

import atexit
import contextlib
import dis
import faulthandler
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import children, failures, gpus, monitor, stacks
from .descriptors import OwnFile
from .journal import contained, journal
from .patching import after_import, before, wrap
from .threads import process

LAUNCHERS = {
    "torch.distributed.launcher.api": "launch_agent",
    "accelerate.commands.launch": "simple_launcher",
}
PACKAGES = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "transformers", "accelerate")
TEARDOWN_PAUSE_S = 0.02

before_exit: list[Callable[[], None]] = []
_last_exit: dict[str, Any] = {}
_fault_file: list[OwnFile] = []
_outermost: list[FrameType] = []  # the main thread's first frame, once `sys.exit` has been called


def install() -> None:
    # This runs before the exit handlers, which may hang, and whatever `sys.excepthook` has become.
    threading._register_atexit(_main_thread_ended)  # type: ignore[attr-defined]
    atexit.register(_exiting)
    before(sys, "exit", _remember_exit)
    before(os, "_exit", _exiting_at_once)
    for name in ("execv", "execve"):
        before(os, name, lambda *_, **__: journal.append() if journal.deferred else None)
    children.install()
    monitor.collectors.append(_keep_fault_file)
    os.register_at_fork(after_in_child=_last_exit.clear)
    after_import("multiprocessing.process", lambda module: wrap(module.BaseProcess, "_bootstrap", _bootstrap))
    for module_name, function in LAUNCHERS.items():
        after_import(module_name, _launcher_hook(function))
    after_import("torch.distributed.elastic.agent.server.local_elastic_agent", _watch_rounds)
    if ("RANK" in os.environ or "LOCAL_RANK" in os.environ) and not _started_by_multiprocessing():
        journal.open()


def _launcher_hook(function: str) -> Callable[[Any], None]:
    return lambda module: before(module, function, lambda *_, **__: journal.write("launcher"))


def _watch_rounds(module: Any) -> None:
    """Each node's torchrun counts only its own failures as restarts. All agree on the round of their rendezvous."""
    starts = itertools.count()

    def tell_workers(_: Any, worker_group: Any) -> None:
        shared = getattr(worker_group.spec.rdzv_handler, "_state_holder", None)
        os.environ["DEVCHECK_ROUND"] = str(shared.state.round if shared else next(starts))

    before(module.LocalElasticAgent, "_start_workers", tell_workers)


def _started_by_multiprocessing() -> bool:
    return any(word.startswith("from multiprocessing") for word in getattr(sys, "orig_argv", []))


def torch_imported() -> None:
    if not _started_by_multiprocessing():  # it may be one of a DataLoader's many workers
        enrol()


def enrol() -> None:
    """From here on this process counts as one that runs torch."""
    if monitor.is_running():
        return
    record_versions()
    monitor.start()
    if journal.is_open and (_fault_file or not faulthandler.is_enabled()):
        _fault_file[:] = [OwnFile(journal.stem + ".fault")]
        faulthandler.enable(_fault_file[0].fileno(), all_threads=False)


def _keep_fault_file() -> None:
    """faulthandler writes to a bare number, which must not become that of a file of the user's."""
    if _fault_file and not _fault_file[0].is_held():
        faulthandler.disable()
        _fault_file.clear()


def record_versions() -> None:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    journal.write("versions", packages={name: str(version) for name, version in loaded.items() if version})


def _bootstrap(original: Callable[..., Any], child: Any, /, *args: Any, **kwargs: Any) -> Any:
    contained(_watch_child)(child)
    return original(child, *args, **kwargs)


def _watch_child(child: Any) -> None:
    target = getattr(child, "_target", None)
    module = getattr(target, "__module__", None) or ""
    if "torch" not in sys.modules or module.startswith(("torch.utils.data", "multiprocessing", "concurrent")):
        return
    enrol()
    journal.write("child", index=child._args[1] if module == "torch.multiprocessing.spawn" else None)
    wrap(child, "run", _run_child)


def _run_child(original: Callable[[], None]) -> None:
    try:
        original()
        _last_exit.clear()  # the program has caught it
    except SystemExit as leaving:
        if leaving.code and isinstance(leaving.__context__, Exception):
            _crashed(leaving.__context__)
        raise
    except Exception as error:
        _crashed(error)
        raise


@contained
def _crashed(error: BaseException) -> None:
    if journal.is_open:
        journal.write("crash", failure=failures.describe(error, is_fatal=True), time=time.monotonic())


@contained
def _main_thread_ended() -> None:
    error = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    # pytest and debuggers set these too, for exceptions that never reached the top.
    if isinstance(error, Exception) and trace is not None and trace.tb_frame.f_back is None:
        _crashed(error)
    # A `sys.exit` that the program has caught did not end it.
    if _outermost and dis.opname[_outermost[0].f_code.co_code[_outermost[0].f_lasti]].startswith("RETURN_"):
        _last_exit.clear()
    _outermost.clear()


def _remember_exit(status: Any = None, /) -> None:
    if journal.is_open and threading.current_thread() is threading.main_thread():
        _outermost[:] = list(stacks.walk(sys._getframe(1)))[-1:]
        _last_exit.update(
            status=status if isinstance(status, int) else int(status is not None),
            frames=stacks.user_stack(),
            unwinding=failures.describe_in_flight() if status else None,
        )


def _exiting_at_once(status: int) -> None:
    caller = next(frame for frame in stacks.walk(sys._getframe()) if stacks.owner(frame) != stacks.OWN)
    if stacks.owner(caller) != stacks.LIBRARY:  # multiprocessing ends every forked child this way
        _remember_exit(status)
    _last_exit["status"] = status
    _record_exit()


@contained
def _exiting() -> None:
    _record_exit()
    if "_devcheck.agent.collectives" in sys.modules:
        # A gloo thread that frees its last tensor needs the GIL, and aborts if Python has begun to finalise.
        time.sleep(TEARDOWN_PAUSE_S)


def _record_exit() -> None:
    for finish in before_exit:
        with contextlib.suppress(RuntimeError):  # a peer has gone, which the records show
            finish()
    if journal.is_open:
        if monitor.is_running():
            monitor.stop()
            gpus.survey()
            record_versions()
        journal.write("exit", time=time.monotonic(), steps=process.steps, forwards=process.forwards, **_last_exit)
