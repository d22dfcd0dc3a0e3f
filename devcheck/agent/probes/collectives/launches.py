"""Real NCCL: which launches are incomplete, and what waits for each. This runs on the monitor's thread.

torch's Flight Recorder says what is incomplete. Where it is off, or does not see the backend, the latest launches are
listed as unobserved.
"""

from __future__ import annotations

import bisect
import json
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
from . import graphs, streams
from .streams import LAUNCH, RECORD, WAIT

MOST_UNOBSERVED = 32
REFRESH_S = 0.2  # torch's own count of what is complete may be 0.1 s behind

Reach = dict[tuple, int]  # for each communicator, the last listed launch that something waits for


def install(devices: Devices) -> None:
    if has_real_cuda(devices):
        hooks.gpu_work.append(_Reader().describe)


class Pending:
    """The launches that the proof needs: the first incomplete one of each sequence, and the unobserved ones."""

    def __init__(self, entries: list[tuple], incomplete: dict[int, float], unobserved: set[int]) -> None:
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

    def _add(self, entry: tuple, timeout: float | None) -> None:
        _, stream, op_ids, route, time_ns, marker = entry
        reach, sequences = self._merged(stream, route.communicator), {sequence for sequence, _ in op_ids}
        if timeout is None or not sequences <= self._sequences:
            launch = Launch(
                list(op_ids),
                after=sorted(reach.values()),
                observed=timeout is not None,
                running=timeout is not None and not reach and streams.has_reached(route.device, marker),
                timeout=timeout,
                time=time.monotonic() - (time.time_ns() - time_ns) / 1e9,
            )
            self.launches.append(launch)
            reach[route.communicator] = len(self.launches) - 1
        if timeout is not None:
            self._sequences |= sequences
        self._behind.update(dict.fromkeys([route.communicator, *op_ids], reach))

    def holding_up(self, stream_or_token: object) -> list[int]:
        return sorted(self._behind.get(stream_or_token, {}).values())


class _Reader:
    def __init__(self) -> None:
        self._nothing = self._pending = Pending([], {}, set())
        self._read_at = 0.0
        self._read_for: tuple = (None, None)
        self._counts: dict[str, Any] = {}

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
            summary, earlier = _flight_recorder(entries=False), self._counts
            self._counts = counts = summary.get("pg_status", {})
            if not host_is_still and not any(_is_held(now, earlier.get(group)) for group, now in counts.items()):
                return self._nothing
            reading_for = (streams.log[-1], counts)
            is_news = reading_for[0] is not self._read_for[0] or counts != self._read_for[1]
            if is_news or (self._pending.launches and time.monotonic() - self._read_at >= REFRESH_S):
                # With a blocking wait torch has no watchdog, and its entries are never marked as complete.
                recorded = set(() if blocks_host() else summary.get("pg_config", ()))
                self._pending = _read(recorded)
                self._read_at, self._read_for = time.monotonic(), reading_for
            return self._pending


def _is_held(now: dict[str, str], earlier: dict[str, str] | None) -> bool:
    completed = now["last_completed_collective"]
    return completed != now["last_enqueued_collective"] and completed == (earlier or now)["last_completed_collective"]


def _flight_recorder(entries: bool) -> dict[str, Any]:
    return json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(entries, True))


def _read(recorded_groups: set[str]) -> Pending:
    entries = list(streams.log)
    launches = [(at, entry) for at, entry in enumerate(entries) if entry[0] == LAUNCH and entry[2]]
    by_group: dict[str, list[tuple[int, int]]] = {}
    unobserved = []
    for at, (_, _, _, route, time_ns, _) in launches:
        if route.group in recorded_groups and not route.is_replay:
            by_group.setdefault(route.group, []).append((time_ns, at))
        else:
            unobserved.append(at)
    incomplete = {}
    # Asking makes a context on this thread's current GPU, which at first is GPU 0.
    device = next(filter(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())), None)
    if by_group and device is not None:
        torch._C._cuda_setDevice(device)
        for active in _flight_recorder(entries=True).get("entries", ()):
            # An entry belongs to the group's last launch before it. torch's numbers count batches in their own way.
            own = by_group.get(active["process_group"][0], [])
            index = bisect.bisect_right(own, (active["time_created_ns"], len(entries))) - 1
            if index >= 0 and _has_own_kernel(active["profiling_name"], entries[own[index][1]][3]):
                incomplete[own[index][1]] = active["timeout_ms"] / 1000
    return Pending(entries, incomplete, set(unobserved[-MOST_UNOBSERVED:]))


def _has_own_kernel(name: str, route: streams.Route) -> bool:
    """The parts of a batch, or of an uneven gather, stay "scheduled" for ever."""
    return name == "nccl:coalesced" if route.is_batch else not name.endswith("_oop")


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
