"""A thread that tells the watchdog what this process is doing now, so that waits cost the job no records."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from . import flushing, gpus, identity, stacks
from .helpers import helpers
from .journal import contained, journal
from .threads import ThreadState, Ticket, blocks_host, process

TICK_S = 0.07
TICKS_BETWEEN_STATES = 14  # while nothing waits
BUSY_SHARE = 0.2  # of a core, over one tick
IDLE_SHARE, IDLE_WINDOW_S = 0.1, 0.5

# The parts that need torch add themselves.
collectors: list[Callable[[], None]] = []
while_waiting: list[Callable[[list[Ticket]], None]] = []
gpu_observers: list[Callable[[bool, FrameType | None], dict[str, Any]]] = []

_running: dict[str, Any] = {}
os.register_at_fork(after_in_child=_running.clear)


def is_running() -> bool:
    return bool(_running)


def start() -> None:
    journal.may_defer = True
    _running.update(stop=threading.Event(), done=threading.Event())
    # Not a threading.Thread: programs that count or join their threads must not meet it.
    _thread.start_new_thread(_run, (_running["stop"], _running["done"]))


def stop() -> None:
    journal.may_defer = False
    _running["stop"].set()
    _running["done"].wait(1)


def _run(stopping: threading.Event, done: threading.Event) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must wake the user's threads
    _watch(stopping)
    done.set()


@contained
def _watch(stopping: threading.Event) -> None:
    beat, last_position, since, was_waiting = 0, None, time.monotonic(), False
    clock, cpu = time.monotonic(), _backend_time()
    is_remote = identity.system() != os.environ.get("DEVCHECK_SYSTEM", identity.system())
    idleness, has_flushed = _Idleness(), False
    while not stopping.wait(TICK_S):
        beat += 1
        now, used = time.monotonic(), _backend_time()
        busy = used - cpu > BUSY_SHARE * (now - clock)
        clock, cpu = now, used
        position = _position()
        journal.append()
        start_segment_if_full()
        idle_s = idleness.seconds(now)
        still, is_due = position == last_position, beat % TICKS_BETWEEN_STATES == 1
        if not still:
            last_position, since = position, now
        for collect in collectors:
            collect()
        on_gpu = (
            gpu_observers[0](still, _main_frame()) if process.stream_lanes and (still or is_due or was_waiting) else {}
        )
        waiting = still and bool(position[1] or on_gpu.get("launches") or on_gpu.get("host", {}).get("launching"))
        if waiting:
            launched = [ticket for launch in on_gpu.get("launches", ()) for ticket in launch["tickets"]]
            for observe in while_waiting:
                observe([*launched, *(ticket for tickets in position[1] for ticket in tickets)])
        is_joining = still and _joined_child(_main_frame())
        if (waiting or is_joining) and not has_flushed and journal.is_asked_to_flush():
            flushing.flush_files()
            has_flushed = True
        if waiting or was_waiting or is_due or is_joining:
            on_gpu.get("host", {})["since"] = since
            state = {**_state(waiting, busy), **on_gpu, "beat": beat, "operations": position[0], "time": now}
            if not waiting or _position() == position:  # or it has moved since the waits were read
                journal.publish({**state, "still_s": now - since, "idle_s": idle_s, "has_flushed": has_flushed})
            if is_remote and is_due:
                journal.sync()
        if is_due:
            gpus.survey(frame=_main_frame())
        if waiting and not was_waiting:
            flushing.flush_output()
        was_waiting = waiting


def _backend_time() -> float:
    """The CPU time of the main thread and of native ones. Python's other threads move no collective's data."""
    seconds = time.process_time() - time.thread_time()
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and thread.native_id:
            with contextlib.suppress(OSError):  # `pthread_getcpuclockid` would crash on a thread that has ended
                seconds -= time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds


def start_segment_if_full() -> None:
    if journal.is_full():
        with process.issuing:
            journal.start_segment(process.operations)


class _Idleness:
    """For how long the process has used next to no CPU, and made no collective, optimizer step or batch."""

    def __init__(self) -> None:
        self._since = self._clock = time.monotonic()
        self._cpu, self._progress = time.process_time(), (0, 0, 0)

    def seconds(self, now: float) -> float:
        progress = (process.operations, process.steps, process.batches)
        if progress != self._progress:
            self._since, self._progress = now, progress
        if now - self._clock >= IDLE_WINDOW_S:
            used = time.process_time()
            self._since = now if used - self._cpu > IDLE_SHARE * (now - self._clock) else self._since
            self._clock, self._cpu = now, used
        return max(0, self._clock - self._since)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _position() -> tuple[int, list[Any], Any]:
    waits = [tuple(tickets) for state in list(process.threads.values()) if (tickets := _awaited(state))]
    frame = _main_frame() if process.stream_lanes else None
    return process.operations, waits, frame and (id(frame), frame.f_lasti)


def _awaited(state: ThreadState) -> Sequence[Ticket]:
    """What a thread itself waits for. On NCCL, `wait()` holds up only a stream, unless torch is told otherwise."""
    if state.connecting:
        return state.connecting
    if not process.stream_lanes or state.timeout or blocks_host():
        return state.waiting or state.launching
    return [ticket for ticket in state.waiting if ticket[0] not in process.stream_lanes]


def _state(waiting: bool, busy: bool) -> dict[str, Any]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle through this frame would keep the job's frames, and their tensors
    main = threading.main_thread()
    top = frames.get(main.ident or 0)
    waits: list[dict[str, Any]] = []
    others = {}
    for ident, frame in sorted(frames.items(), key=lambda item: item[0] != main.ident):
        state = process.threads.get(ident)
        if waiting and state and (tickets := _awaited(state)):
            waits.append(
                {
                    "tickets": list(tickets),
                    "connecting": bool(state.connecting),
                    "timeout": state.timeout,
                    "main": ident == main.ident,
                    "frames": stacks.user_stack(frame),
                }
            )
        elif ident != main.ident:
            others[ident] = frame
    shown = [frame for frame in stacks.walk(top) if stacks.owner(frame) != stacks.OWN]
    return {
        "waits": waits,
        "joining": _joined_child(top),
        "helpers": helpers(others, {ticket for wait in waits for ticket in wait["tickets"]}),
        "steps": process.steps,
        "forwards": process.forwards,
        "alarm": signal.getitimer(signal.ITIMER_REAL)[0] > 0,
        "busy": busy,
        "frames": stacks.user_stack(top) if shown else [],
        "innermost": stacks.describe(shown[0]) if shown else None,
    }


def _joined_child(top: FrameType | None) -> int | None:
    """The child process that a thread waits for without a timeout."""
    for frame in stacks.walk(top):
        if stacks.owner(frame) == stacks.USER:
            return None
        call = (stacks.module_of(frame), frame.f_code.co_name)
        if call in (("multiprocessing.process", "join"), ("subprocess", "wait")):
            names = frame.f_locals
            child = getattr(names["self"], "_popen", names["self"])
            return getattr(child, "pid", None) if names.get("timeout") is None else None
    return None
