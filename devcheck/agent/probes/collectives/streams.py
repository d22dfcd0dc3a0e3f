"""Real NCCL: a log of what each CUDA stream is told to wait for. The job only appends, and the monitor reads it."""

from __future__ import annotations

import collections
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ....protocol.values import OpId
from ... import threads
from ...devices import Devices, has_real_cuda
from ...patching import before, wrap, wrap_native
from ...writing.journal import contained

MOST_ENTRIES = 8_192  # CUDA lets a host run about a thousand launches ahead of a stream
MOST_MARKERS = 256

# Each entry is its kind, a stream, and:
LAUNCH = 0  # the operation ids, the Route, the time in nanoseconds, the number of its marker or None
WAIT = 1  # the operation ids that the stream now waits for
RECORD = 2  # a token, which stands for all that the stream waits for at this point
WAIT_EVENT = 3  # the token of the event that the stream now waits for


class Route(NamedTuple):
    """How an operation reaches the GPU."""

    group: str  # torch's name
    communicator: tuple  # the kernels of one run in the order of their launch, on whichever streams
    device: int
    is_batch: bool = False
    is_replay: bool = False  # of a CUDA graph, which Flight Recorder does not see


log: collections.deque[tuple] = collections.deque(maxlen=MOST_ENTRIES)
os.register_at_fork(after_in_child=log.clear)

_markers: dict[tuple[int, int], tuple[int, Any]] = {}  # by device and slot: the number that last used it, the event
_marker_numbers = itertools.count()
_streams: dict[tuple[int, int], Any] = {}


def current() -> int:
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def launch(op_ids: list[OpId], route: Route, marked: bool, waited: bool, begun_ns: int = 0) -> None:
    """A `marked` launch may complete without its peers, so its being incomplete tells something only once it runs."""
    stream = torch._C._cuda_getCurrentRawStream(route.device)
    marker = _mark(route.device, stream) if marked else None
    log.append((LAUNCH, stream, op_ids, route, begun_ns or time.time_ns(), marker))
    if waited:
        log.append((WAIT, stream, op_ids))


@contained
def wait(op_ids: Sequence[OpId]) -> None:
    if threads.process.stream_sequences:
        log.append((WAIT, current(), tuple(op_ids)))


@contained
def record_point() -> object:
    """A token for all that the current stream waits for now."""
    log.append((RECORD, current(), token := object()))
    return token


def _mark(device: int, stream: int) -> int:
    number = next(_marker_numbers)
    slot = (device, number % MOST_MARKERS)
    event = _markers[slot][1] if slot in _markers else torch._C._CudaEventBase()
    if (device, stream) not in _streams:
        _streams[device, stream] = torch.cuda.current_stream(device)
    _markers[slot] = (number, event)
    event.record(_streams[device, stream])
    return number


def has_reached(device: int, marker: int | None) -> bool:
    """Whether the stream has run all that came before a marked launch."""
    number, event = _markers.get((device, (marker or 0) % MOST_MARKERS), (-1, None))
    return number == marker and event.query()


def token_of(event: Any) -> object:
    return getattr(event, "_devcheck_token", None)


def install(devices: Devices) -> None:
    if not has_real_cuda(devices):
        return
    # `wait_stream`, `record_event` and `wait_event` all come down to these two.
    before(torch.cuda.Event, "record", _recorded)
    before(torch.cuda.Event, "wait", _awaited)
    before(torch.UntypedStorage, "copy_", _copying)
    for name in ("_cuda_setStream", "_accelerator_setStream"):
        wrap(torch._C, name, _switching)
    for name in ("__enter__", "__exit__"):
        wrap_native(torch.Stream, name, _switching)


def _copying(target: Any, source: Any, non_blocking: bool = False) -> None:
    """A storage's copy, as in `torch.save`, waits for its stream with the GIL held, which would silence the monitor.

    So the same wait is made first, without the GIL.
    """
    on_gpus = [each.device for each in (target, source) if each.device.type == "cuda"]
    if log and len(on_gpus) == 1 and not non_blocking and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(on_gpus[0]).synchronize()


def _handle(stream: Any) -> int | None:
    return current() if stream is None else getattr(stream, "cuda_stream", None)


def _recorded(event: Any, stream: Any = None) -> None:
    event._devcheck_token = object() if log else None
    if log:
        log.append((RECORD, _handle(stream), event._devcheck_token))


def _awaited(event: Any, stream: Any = None) -> None:
    if (token := token_of(event)) and (handle := _handle(stream)) is not None:
        log.append((WAIT_EVENT, handle, token))


def _switching(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _remember_stream()
    return result


@contained
def _remember_stream() -> None:
    """Only a thread itself can ask for its current stream."""
    threads.current().stream = current()
