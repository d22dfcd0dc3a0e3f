"""Which of the agent's logged launches torch's Flight Recorder has as incomplete. This runs on the monitor's thread."""

from __future__ import annotations

import bisect
import json
import time
from typing import Any, NamedTuple

import torch

from ... import groups
from . import streams
from .streams import LAUNCH

MOST_UNOBSERVED = 32
# `nccl2` notices only once a second that a kernel is complete, where the older engine looks when it is asked.
LAG_S = 2

_native = torch._C._distributed_c10d
_begun_at: dict[int, float] = {}  # when each marker was first seen to be reached


class Incomplete(NamedTuple):
    timeout: float
    has_begun: bool  # its stream has run all that came before it


def _dump(engine: str, entries: bool) -> dict[str, Any]:
    if engine == "nccl":
        return json.loads(_native._dump_nccl_trace_json(entries, True))
    is_hooked = hasattr(torch.distributed.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS")
    return json.loads(_native._dump_fr_trace_json(entries, True, engine)) if is_hooked else {}


def summary() -> tuple[dict[Any, dict[str, str]], dict[str, str]]:
    """Each group's counts of operations, and the engine of each group that is recorded, by its name."""
    counts, recorded = {}, {}
    for engine in {group.engine for group in list(groups.known.values()) if group.engine}:
        dumped = _dump(engine, entries=False)
        counts.update({(engine, number): each for number, each in dumped.get("pg_status", {}).items()})
        recorded.update(dict.fromkeys(dumped.get("pg_config", ()), engine))
    return counts, recorded


def read(entries: list[tuple], recorded: dict[str, str]) -> tuple[dict[int, Incomplete], set[int]]:
    """The positions of the launches that are incomplete, and of the latest ones that may be."""
    by_group: dict[str, list[tuple[int, int]]] = {}
    unobserved = set()
    for at, (_, _, op_ids, route, time_ns, _) in ((at, each) for at, each in enumerate(entries) if each[0] == LAUNCH):
        if route.group in recorded and not route.is_replay:
            by_group.setdefault(route.group, []).append((time_ns, at))
        elif op_ids:
            unobserved.add(at)
    # Asking makes a context on this thread's current GPU, which at first is GPU 0.
    device = next(filter(torch._C._cuda_hasPrimaryContext, range(torch._C._cuda_getDeviceCount())), None)
    incomplete = {}
    for engine in {recorded[group] for group in by_group} if device is not None else ():
        torch._C._cuda_setDevice(device)
        for active in _dump(engine, entries=True).get("entries", ()):
            # An entry belongs to the group's last launch before it. torch's numbers count batches in their own way.
            own = by_group.get(active["process_group"][0], [])
            index = bisect.bisect_right(own, (active["time_created_ns"], len(entries))) - 1
            if index >= 0 and _has_own_kernel(active["profiling_name"], entry := entries[at := own[index][1]]):
                has_begun = streams.has_reached(entry[3].device, entry[5])
                if engine == "nccl" or _has_outlasted_lag(entry, has_begun):
                    incomplete[at] = Incomplete(active["timeout_ms"] / 1000, has_begun)
                else:
                    unobserved.add(at)
    return incomplete, set(sorted(unobserved - incomplete.keys())[-MOST_UNOBSERVED:])


def _has_own_kernel(name: str, entry: tuple) -> bool:
    """A refused call stays "scheduled" for ever. Under the older engine, so do the parts of a batch or a gather."""
    _, _, op_ids, route, _, _ = entry
    if not op_ids or not name.startswith("nccl:"):
        return bool(op_ids)
    return name == "nccl:coalesced" if route.is_batch else not name.endswith("_oop")


def _has_outlasted_lag(entry: tuple, has_begun: bool) -> bool:
    *_, time_ns, marker = entry
    if not has_begun:
        return time.time_ns() - time_ns > LAG_S * 1e9
    if len(_begun_at) > streams.MOST_MARKERS:
        _begun_at.clear()
    return time.monotonic() - _begun_at.setdefault(marker, time.monotonic()) > LAG_S
