"""A thread that tells devcheck what this process is doing now, so that waits cost the job no records."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ..frameworks.ownership import OWN, USER
from ..protocol import environment, identity
from ..protocol.state import State, Wait
from ..protocol.values import OpId
from . import hooks, stacks
from .threads import ThreadState, blocks_host, process
from .writing.journal import contained, journal

TICK_S = 0.07
TICKS_BETWEEN_STATES = 14  # while nothing waits
BUSY_SHARE = 0.2  # of a core, over one tick
IDLE_SHARE, IDLE_WINDOW_S = 0.1, 0.5

_running: list[_Monitor] = []
os.register_at_fork(after_in_child=_running.clear)


def is_running() -> bool:
    return bool(_running)


def start() -> None:
    journal.may_defer = True
    _running.append(_Monitor())
    # Not a threading.Thread: programs that count or join their threads must not meet it.
    _thread.start_new_thread(_running[0].run, ())


def stop() -> None:
    journal.may_defer = False
    for monitor in _running:
        monitor.stopping.set()
        monitor.done.wait(1)


def start_segment_if_full() -> None:
    if journal.is_full():
        with process.issuing:
            journal.start_segment(process.operations)


class _Position(NamedTuple):
    """It stays the same for as long as the process stands still."""

    operations: int
    waits: list[tuple[OpId, ...]]
    instruction: tuple[int, int] | None  # of the main thread, on NCCL, where any call may wait for the GPU


class _Monitor:
    def __init__(self) -> None:
        self.stopping, self.done = threading.Event(), threading.Event()
        self._beat, self._was_waiting = 0, False
        self._position: _Position | None = None
        self._clock = self._since = time.monotonic()
        self._cpu, self._idleness = 0.0, _Idleness()
        self._is_remote = identity.system() != os.environ.get(environment.SYSTEM, identity.system())

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must wake the user's threads
        contained(self._watch)()
        self.done.set()

    def _watch(self) -> None:
        self._cpu = _backend_time()
        while not self.stopping.wait(TICK_S):
            self._tick()

    def _tick(self) -> None:
        self._beat += 1
        now, cpu, position = time.monotonic(), _backend_time(), _position()
        state = State(self._beat, position.operations, now, busy=cpu - self._cpu > BUSY_SHARE * (now - self._clock))
        is_still, is_due = position == self._position, self._beat % TICKS_BETWEEN_STATES == 1
        self._clock, self._cpu, self._position, self._since = now, cpu, position, self._since if is_still else now
        state.still_s, state.idle_s = now - self._since, self._idleness.seconds(now)
        journal.append()
        start_segment_if_full()
        for tick in hooks.tick:
            tick()
        for observe in hooks.gpu_work if process.stream_sequences and (is_still or is_due or self._was_waiting) else ():
            state.launches, state.host = observe(is_still, _main_frame())
        is_waiting = is_still and bool(position.waits or state.launches or (state.host and state.host.launching))
        if is_waiting or self._was_waiting or is_due or (is_still and _joined_child(_main_frame())):
            self._publish(state, is_waiting)
        if is_due:
            self._each_second()
        for began in hooks.wait_began if is_waiting and not self._was_waiting else ():
            began()
        self._was_waiting = is_waiting

    def _publish(self, state: State, is_waiting: bool) -> None:
        if state.host:
            state.host.since = self._since
        _describe_threads(state, is_waiting)
        if not is_waiting or _position() == self._position:  # or it has moved since the waits were read
            journal.publish(state)

    def _each_second(self) -> None:
        if self._is_remote:
            journal.sync()
        for observe in hooks.each_second:
            observe(_main_frame())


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


def _backend_time() -> float:
    """The CPU time of the main thread and of native ones. Python's other threads move no collective's data."""
    seconds = time.process_time() - time.thread_time()
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and thread.native_id:
            # This is Linux's id for a thread's clock. `pthread_getcpuclockid` would crash on a thread that has ended.
            with contextlib.suppress(OSError):
                seconds -= time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds


def _main_frame() -> FrameType | None:
    return stacks.of_threads().get(threading.main_thread().ident or 0)


def _position() -> _Position:
    waits = [tuple(op_ids) for thread in list(process.threads.values()) if (op_ids := _awaited(thread))]
    frame = _main_frame() if process.stream_sequences else None
    return _Position(process.operations, waits, (id(frame), frame.f_lasti) if frame else None)


def _awaited(thread: ThreadState) -> Sequence[OpId]:
    """What a thread itself waits for. On NCCL, `wait()` holds up only a stream, unless torch is told otherwise."""
    if thread.connecting:
        return thread.connecting
    if not process.stream_sequences or thread.timeout or blocks_host():
        return thread.waiting or thread.launching
    return [op_id for op_id in thread.waiting if op_id[0] not in process.stream_sequences]


def _describe_threads(state: State, is_waiting: bool) -> None:
    frames = stacks.of_threads()
    del frames[threading.get_ident()]  # a cycle through this frame would keep the job's frames, and their tensors
    main = threading.main_thread().ident or 0
    top, waits, others = frames.get(main), [], {}
    for ident, frame in sorted(frames.items(), key=lambda item: item[0] != main):
        thread = process.threads.get(ident)
        if is_waiting and thread and (op_ids := _awaited(thread)):
            stack = stacks.user_stack(frame)
            waits.append(Wait(list(op_ids), thread.timeout, ident == main, stack, bool(thread.connecting)))
        elif ident != main:
            others[ident] = frame
    state.waits, state.joining = waits, _joined_child(top)
    state.steps, state.forwards = process.steps, process.forwards
    state.alarm = signal.getitimer(signal.ITIMER_REAL)[0] > 0
    if innermost := next((frame for frame in stacks.walk(top) if stacks.owner(frame) != OWN), None):
        state.frames, state.innermost = stacks.user_stack(top), stacks.describe(innermost)
    for describe in hooks.describe_state:
        describe(state, others)


def _joined_child(top: FrameType | None) -> int | None:
    """The child process that a thread waits for without a timeout."""
    for frame in stacks.walk(top):
        if stacks.owner(frame) == USER:
            return None
        call = (stacks.module_of(frame), frame.f_code.co_name)
        if call in (("multiprocessing.process", "join"), ("subprocess", "wait")):
            names = stacks.locals_of(frame)
            child = getattr(names["self"], "_popen", names["self"])
            return getattr(child, "pid", None) if names.get("timeout") is None else None
    return None
