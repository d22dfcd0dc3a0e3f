"""Streams and events. Work runs at once on the CPU, so there is never anything to wait for."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch

from .. import machine
from ..tensors import places, unwaited
from . import graphs

_ids = itertools.count(1)


class _Current(threading.local):
    def __init__(self) -> None:
        self.stream_ids: dict[int, int] = {}


_current = _Current()


class Event:
    cuda_event = event_id = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device: torch.device | None = None
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.device, self._time = (stream or current_stream()).device, time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        unwaited.host_has_waited()

    def query(self) -> bool:
        unwaited.host_has_waited()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)


class Stream:
    device_type = 1  # CUDA

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        index = identity.get("device_index", machine.thread.device if device is None else places.parse(device))
        self.device_index, self.priority = index or 0, priority
        self.stream_id = self.cuda_stream = identity["stream_id"] if "stream_id" in identity else next(_ids)
        self._entered: list[Any] = []

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.device_index == machine.CPU else torch.device("cuda", self.device_index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device_index, self.stream_id) == (
            other.device_index,
            other.stream_id,
        )

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __enter__(self) -> Stream:
        self._entered.append(torch.cuda.stream(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__(*error)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass

    def synchronize(self) -> None:
        unwaited.host_has_waited()

    def query(self) -> bool:
        unwaited.host_has_waited()
        return True

    def is_capturing(self) -> bool:
        return graphs.is_capturing()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def current_stream(index: int | None = None) -> Stream:
    return Stream(
        **dict(zip(("stream_id", "device_index"), _identity(machine.thread.device if index is None else index)))
    )


def _identity(index: int) -> tuple[int, int, int]:
    index = machine.thread.device if index < 0 else index
    return _current.stream_ids.get(index, 0), index, Stream.device_type


def _set_stream(stream_id: int, device_index: int, device_type: int = 1) -> None:
    machine.thread.device, _current.stream_ids[device_index] = device_index, stream_id


def install() -> None:
    for module in (torch, torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = Stream, Event
    torch._C._cuda_getCurrentStream = _identity
    torch._C._cuda_getCurrentRawStream = lambda index: _identity(index)[0]
    torch._C._cuda_getDefaultStream = lambda index: (0, *_identity(index)[1:])
    torch._C._cuda_setStream = _set_stream
    torch._C._accelerator_getStream = current_stream
    torch._C._accelerator_setStream = lambda stream: _set_stream(stream.stream_id, stream.device_index)
    # Its argument parser would refuse this Stream before the mode is asked.
    torch.Tensor.record_stream = lambda tensor, stream: None
