"""Where probes join in. Each is a list of functions: a probe's `install` appends, and its owner calls them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

from ..protocol.state import Host, Launch, State
from ..protocol.values import Misplaced

E = TypeVar("E")

# The life of the process.
joining: list[Callable[[], None]] = []  # it calls `init_process_group`
group_made: list[Callable[[Any], None]] = []  # with each `ProcessGroup` that is watched
leaving: list[Callable[[], None]] = []  # it destroys the default group
exiting: list[Callable[[], None]] = []  # the monitor still runs, so these may wait for other ranks
monitor_stopped: list[Callable[[], None]] = []  # then these finish what it does at each tick, with no race against it
explain_error: list[Callable[[BaseException, str], Misplaced | None]] = []  # with its message

# Training.
all_reducing: list[Callable[[list[Any], Any], None]] = []  # the program's own call, with its tensors and `Group`
backward: list[Callable[[Any], None]] = []  # with the tensors that it begins at

# On the monitor's thread.
tick: list[Callable[[], None]] = []  # every 70 ms
each_second: list[Callable[[FrameType | None], None]] = []  # with the main thread's frame
# What is on the GPU, given whether the main thread stands still, and its frame.
gpu_work: list[Callable[[bool, FrameType | None], tuple[Sequence[Launch], Host | None]]] = []
wait_began: list[Callable[[], None]] = []
# Adds to a state before it is published. The frames are those of the threads that do not wait, less the main one.
describe_state: list[Callable[[State, dict[int, FrameType]], None]] = []

_listeners: dict[type, list[Callable[[Any], None]]] = {}


def listen(kind: type[E], listener: Callable[[E], None]) -> None:
    """To one of the events in frameworks/definition.py."""
    _listeners.setdefault(kind, []).append(listener)


def announce(event: object) -> None:
    for listener in _listeners.get(type(event), ()):
        listener(event)
