"""What may still act in a process whose main thread waits. Only what is known to be harmless does not count."""

from __future__ import annotations

import sys
import threading
from types import FrameType, FunctionType, MethodType
from typing import Any

from ....frameworks.ownership import OWN, USER
from ....frameworks.registry import FRAMEWORKS
from ....protocol.state import State
from ... import hooks, stacks
from ...threads import process

_HARMLESS_PREFIXES = tuple(f"{module}." for each in FRAMEWORKS for module in each.harmless_threads)
_POOLS = ("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool")
_STARTING = ("threading", "sentry_sdk.integrations.threading")  # these start every thread
_WAITING = ("queue", "selectors", "multiprocessing.connection", "multiprocessing.queues")


def install() -> None:
    hooks.describe_state.append(_list_helpers)


def _list_helpers(state: State, frames: dict[int, FrameType]) -> None:
    """Each phrase follows "rank 0 has"."""
    awaited = {op_id for wait in state.waits for op_id in wait.op_ids}
    threads = {thread.ident: thread for thread in threading.enumerate()}
    acting = [threads.get(ident) for ident, top in frames.items() if not _is_harmless(threads.get(ident), top)]
    named = [thread for thread in acting if thread and not isinstance(thread, threading._DummyThread)]
    found = [f"another thread, {thread.name}" for thread in named]
    found += ["another thread"] * (len(acting) - len(named) > _threads_in_backward())
    rpc = sys.modules.get("torch.distributed.rpc.api")
    if rpc and rpc._is_current_rpc_agent_set():  # its threads have no Python frames until a request comes
        found.append("an RPC server")
    if any(set(op_ids).isdisjoint(awaited) for op_ids in list(process.callbacks.values())):
        found.append("a callback on a Future")
    state.helpers = found


def _threads_in_backward() -> int:
    """On real GPUs a thread of autograd's runs the hooks, for the caller of `backward()`, who waits for it."""
    return sum(state.backward is not None for state in list(process.threads.values())) * bool(process.stream_sequences)


def _is_harmless(thread: threading.Thread | None, top: FrameType) -> bool:
    frames = [frame for frame in stacks.walk(top) if stacks.owner(frame) != OWN][::-1]
    if any(stacks.owner(frame) == USER for frame in frames):
        return False
    modules = [stacks.module_of(frame) for frame in frames]
    if any(module.startswith("torch.distributed.") for module in modules):
        return False
    if isinstance(thread, threading.Timer):
        return _is_listed(_module_of_function(thread.function))
    if thread and thread in getattr(sys.modules.get("fsspec.asyn"), "iothread", ()):  # it serves other threads' calls
        return True
    started_in = next((module for module in modules if module not in _STARTING), "")
    if started_in not in _POOLS:
        return _is_listed(started_in)
    task = next((module for module in modules if module not in (*_POOLS, *_STARTING, *_WAITING)), None)
    return _is_listed(task) if task else not any(map(_has_work, frames))


def _is_listed(module: str) -> bool:
    return f"{module}.".startswith(_HARMLESS_PREFIXES)


def _module_of_function(function: Any) -> str:
    return str(function.__module__) if type(function) in (FunctionType, MethodType) else ""


def _has_work(frame: FrameType) -> bool:
    """A pool's thread that runs a task without Python frames, or waits for a result that may have a callback."""
    module, function = stacks.module_of(frame), frame.f_code.co_name
    if (module, function) == ("concurrent.futures.process", "run"):
        return bool(stacks.locals_of(frame)["self"].pending_work_items)
    if (module, function) == ("multiprocessing.pool", "_handle_results"):
        return bool(stacks.locals_of(frame)["cache"])
    return (module, function) == ("concurrent.futures.thread", "run")
