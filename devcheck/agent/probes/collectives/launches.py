"""Real NCCL: which launches are incomplete, and what waits for each. This runs on the monitor's thread.

torch's Flight Recorder says what is incomplete. Where it is off, or does not see the backend, the latest launches are
listed as unobserved.
"""

from __future__ import annotations

import threading
import time
from types import FrameType
from typing import Any

import torch

from ....frameworks.ownership import OWN
from ....protocol.state import BlockedOn, Host, Launch
from ... import hooks, stacks
from ...devices import Devices, has_real_cuda
from ...threads import ThreadState, blocks_host, process
from ..devices import gpus
from . import flight_recorder, graphs, streams
from .flight_recorder import Incomplete
from .streams import LAUNCH, RECORD, WAIT

REFRESH_S = 0.2  # torch's own count of what is complete may be 0.1 s behind

Reach = dict[tuple, int]  # for each communicator, the last listed launch that something waits for


def install(devices: Devices) -> None:
    if has_real_cuda(devices):
        hooks.gpu_work.append(_Reader().describe)


class Pending:
    """The launches that the proof needs: the first incomplete one of each sequence, and the unobserved ones."""

    def __init__(self, entries: list[tuple], incomplete: dict[int, Incomplete], unobserved: set[int]) -> None:
        self.launches: list[Launch] = []
        self._behind: dict[object, Reach] = {}  # by stream, communicator, operation id, or an event's token
        self._sequences: set[int] = set()
        behind = self._behind
        for at in range(min([*incomplete, *unobserved], default=len(entries)), len(entries)):
            kind, stream, subject, *_ = entries[at]
            if kind == LAUNCH:
                if at in incomplete or at in unobserved:
                    self._add(entries[at], incomplete.get(at))
            elif kind == RECORD:
                behind[subject] = behind.get(stream, {})
            else:
                behind[stream] = self._merged(stream, *(subject if kind == WAIT else [subject]))

    def _merged(self, *keys: object) -> Reach:
        merged: Reach = {}
        for key in keys:
            for communicator, launch in self._behind.get(key, {}).items():
                merged[communicator] = max(launch, merged.get(communicator, 0))
        return merged

    def _add(self, entry: tuple, seen: Incomplete | None) -> None:
        _, stream, op_ids, route, time_ns, _ = entry
        reach, sequences = self._merged(stream, route.communicator), {sequence for sequence, _ in op_ids}
        if seen is None or not sequences <= self._sequences:
            launch = Launch(
                list(op_ids),
                after=sorted(reach.values()),
                observed=seen is not None,
                running=seen is not None and seen.has_begun and not reach,
                timeout=seen.timeout if seen else None,
                time=time.monotonic() - (time.time_ns() - time_ns) / 1e9,
            )
            self.launches.append(launch)
            reach[route.communicator] = len(self.launches) - 1
        if seen is not None:
            self._sequences |= sequences
        self._behind.update(dict.fromkeys([route.communicator, *op_ids], reach))

    def holding_up(self, stream_or_token: object) -> list[int]:
        return sorted(self._behind.get(stream_or_token, {}).values())


class _Reader:
    def __init__(self) -> None:
        self._nothing = self._pending = Pending([], {}, set())
        self._read_at = 0.0
        self._read_for: tuple = (None, None)
        self._counts: dict[Any, Any] = {}

    def describe(self, host_is_still: bool, main_frame: FrameType | None) -> tuple[list[Launch], Host | None]:
        pending = self._look(host_is_still) if streams.log else self._nothing
        main = process.threads.get(threading.main_thread().ident or 0)
        # With several GPUs, nothing shows which of them the thread waits for.
        if main is None or not host_is_still or gpus.works_on_several():
            return pending.launches, None
        blocked_on, awaited = _synchronisation(main_frame, main)
        return pending.launches, Host(
            behind=pending.holding_up(awaited),
            launching=list(main.launching),
            in_backward=main.backward is not None,
            blocked_on=blocked_on,
            behind_event=pending.holding_up(main.after_backward) if _times_last_step(main_frame) else [],
        )

    def _look(self, host_is_still: bool) -> Pending:
        """Listing the incomplete launches takes a millisecond or more, so that is done only if one may be stuck."""
        with graphs.outside_capture() as may_query:
            if not may_query:
                return self._nothing
            (counts, recorded), earlier = flight_recorder.summary(), self._counts
            self._counts = counts
            if not host_is_still and not any(_is_held(now, earlier.get(group)) for group, now in counts.items()):
                return self._nothing
            reading_for = (streams.log[-1], counts)
            is_news = reading_for[0] is not self._read_for[0] or counts != self._read_for[1]
            if is_news or (self._pending.launches and time.monotonic() - self._read_at >= REFRESH_S):
                # With a blocking wait torch has no watchdog, and its entries are never marked as complete.
                entries = list(streams.log)
                self._pending = Pending(entries, *flight_recorder.read(entries, {} if blocks_host() else recorded))
                self._read_at, self._read_for = time.monotonic(), reading_for
            return self._pending


def _is_held(now: dict[str, str], earlier: dict[str, str] | None) -> bool:
    completed = now["last_completed_collective"]
    return completed != now["last_enqueued_collective"] and completed == (earlier or now)["last_completed_collective"]


def _innermost(top: FrameType | None) -> tuple[FrameType | None, tuple[str, str] | None]:
    frame = next((each for each in stacks.walk(top) if stacks.owner(each) != OWN), None)
    return frame, (stacks.module_of(frame), frame.f_code.co_name) if frame else None


def _times_last_step(top: FrameType | None) -> bool:
    """Before some forwards, DDP's logger waits for the events with which it has timed the last backward."""
    return _innermost(top)[1] == ("torch.nn.parallel.distributed", "_pre_forward")


def _synchronisation(top: FrameType | None, state: ThreadState) -> tuple[BlockedOn, object]:
    """The kind of synchronisation that a thread's Python frames show, if any, and its stream or event."""
    frame, call = _innermost(top)
    if frame and call == ("torch.cuda.streams", "synchronize"):
        owner = stacks.locals_of(frame)["self"]
        return "stream", owner.cuda_stream if isinstance(owner, torch.cuda.Stream) else streams.token_of(owner)
    if call in (("torch.cuda", "synchronize"), ("torch.accelerator", "synchronize")):
        return "device", None
    if frame and call == ("torch.distributed.distributed_c10d", "destroy_process_group"):
        return "device" if stacks.locals_of(frame).get("pg") is torch.distributed.group.WORLD else "", None
    # NCCL's barrier synchronises the current stream. One on the CPU waits for no stream.
    if frame and call == ("torch.distributed.distributed_c10d", "barrier") and not stacks.locals_of(frame)["async_op"]:
        is_on_stream = any(sequence in process.stream_sequences for sequence, _ in [*state.launching, *state.waiting])
        return "stream" if is_on_stream else "", state.stream
    return "", state.stream
