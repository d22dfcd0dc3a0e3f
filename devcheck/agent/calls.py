"""A distinct call of a collective, described once and then recorded by its number."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import torch

from . import failures, gpus, graphs, streams, threads
from .groups import Group
from .journal import journal, raised_by_signal_handler
from .threads import ThreadState, Ticket, process

MOST_CALLS = 10_000  # past that, numbering starts again
_MAY_END_ALONE = ("send", "broadcast", "scatter", "reduce", "gather")  # NCCL buffers what is small

_numbered: list[Call] = []
_first_at: dict[int, int] = {}  # by the id of a spot


class Call:
    def __init__(self, group: Group, signature: dict[str, Any], spot: dict[str, Any], device: str | None) -> None:
        operation, has_nccl = signature["operation"], gpus.has_nccl(group.backend)
        on_gpu = has_nccl and device != "cpu"
        self.group, self.signature, self.spot = group, {**signature, "tag": 0} if on_gpu else signature, spot  # no tags
        self.emulated = has_nccl and bool(gpus.virtual)
        self.is_message = operation in ("send", "recv")
        self.sync, self.may_end_alone = signature["sync"], operation in _MAY_END_ALONE
        self._timeout_aborts = on_gpu and _nccl_timeout_aborts()
        self._is_compared = group.compares_calls and not self.is_message
        self.line = b""  # the whole record of issuing it once more
        on_stream = on_gpu and not gpus.virtual
        channel = (operation, signature.get("peer"), self.signature["tag"]) if self.is_message else ()
        self.lane = group.lane(on_stream, *channel)
        self.route = self._route(device) if on_stream else None
        if operation != "barrier":
            gpus.record_collective(device)
        if on_stream:
            process.stream_lanes.add(self.lane.id)

    def _route(self, device: str | None) -> streams.Route:
        group = self.group
        of_pair = self.is_message and not group.serialises_messages
        communicator = (group.id, self.signature.get("peer") if of_pair else None)
        index = (device or "").partition(":")[2]
        return streams.Route(group.name, communicator, int(index) if index else torch._C._cuda_getDevice())

    def _describe(self) -> bytes:
        if len(_numbered) >= MOST_CALLS:
            _forget_numbers()
        fields = {"group": self.group.id, "lane": self.lane.id, "on_stream": self.route is not None}
        # Calls that differ only in their shapes share a spot. The later ones give the number of the first.
        first = _first_at.setdefault(id(self.spot), len(_numbered))
        spot = self.spot if first == len(_numbered) else first
        signature = {**self.signature, "aborts": self._timeout_aborts}
        signature = {name: value for name, value in signature.items() if value is not False}
        journal.write("call", id=len(_numbered), signature=signature, spot=spot, **fields)
        self.line = b"%d\n" % len(_numbered)
        _numbered.append(self)
        return self.line

    def _record(self) -> list[Ticket]:
        lane = self.lane
        with process.issuing:
            # gloo aborts within a call that does not match. NCCL does not, and a write costs a fifth of its launch.
            if self.line and self.route and journal.may_defer:
                journal.deferred.append(self.line)
            else:
                journal.append(self.line or self._describe())
            tickets = [(lane.id, lane.count)]
            lane.count += 1
            process.operations += 1
        return tickets

    def issue(self, state: ThreadState) -> list[Ticket]:
        """Record it, before the backend has it. Empty under a graph's capture."""
        route = self.route
        if route is None:
            tickets = self._record()
            state.connecting = tickets if self._is_compared else ()
            return tickets
        if torch._C._cuda_isCurrentStreamCapturing():
            graphs.on_replay(self._replay)
            return []
        if not self.group.is_connected and (state.batch or not self.is_message):
            state.connecting = self.group.record_connection()
        tickets = self._record()
        if state.batch:
            state.batch.add(self, tickets)
        else:
            state.connecting = tickets if self._is_compared or not tickets[0][1] else state.connecting
            streams.launch(tickets, route, self.may_end_alone, self.sync)
        return tickets

    def _replay(self) -> list[Ticket]:
        """A graph's branches run in any order, so its operations only follow what came before the replay."""
        assert self.route is not None
        tickets = self._record()
        route = self.route._replace(communicator=(self.lane.id,), is_replay=True)
        streams.launch(tickets, route, marked=False, waited=False)
        return tickets

    def run(self, state: ThreadState, tickets: list[Ticket], backend: Callable[..., Any], args: tuple) -> Any:
        """Hand an issued operation to the backend, which may refuse it."""
        if self.route is not None and not state.batch:
            state.launching = tickets
        try:
            return backend(*args)
        except Exception as error:
            if tickets and not raised_by_signal_handler(error):  # a handler runs once the operation is under way
                self._failed(state, tickets, error)
            raise
        finally:
            state.launching = state.connecting = ()

    def _failed(self, state: ThreadState, tickets: list[Ticket], error: Exception) -> None:
        if _is_from_waiting(error):
            threads.record_failure([*tickets, *state.connecting], error)
            return
        ticket = tickets.pop()  # which takes it out of the streams' log too
        for collected in (state.issued, state.batch and state.batch.tickets):
            if collected and collected[-1] == ticket:
                collected.pop()
        with process.issuing:
            self.lane.count -= 1
            journal.write("refused", ticket=ticket)


class Batch:
    """Operations that NCCL launches as one kernel, on the group's own communicator."""

    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self._begun_ns = time.time_ns()
        self._calls: list[Call] = []

    def add(self, call: Call, tickets: list[Ticket]) -> None:
        self.tickets += tickets
        self._calls.append(call)

    def launch(self, state: ThreadState) -> None:
        if self.tickets and (route := self._calls[0].route):
            route = route._replace(communicator=(self._calls[0].group.id, None), is_batch=True)
            marked = any(call.may_end_alone for call in self._calls)
            streams.launch(self.tickets, route, marked, all(call.sync for call in self._calls), self._begun_ns)
            state.launching, state.connecting = self.tickets, [each for each in self.tickets if each[1] == 0]


def _is_from_waiting(error: Exception) -> bool:
    """An error of the call itself may be about a peer: NCCL waits while it connects, and gloo finds it gone."""
    text = failures.message(error).lower()
    about_peers = ("timeout", "timed out", "ncclremoteerror", "connection", "failed to recv")
    is_nccls = isinstance(error, torch.distributed.DistError) and any(phrase in text for phrase in about_peers)
    return is_nccls or "gloo/transport" in text


def _nccl_timeout_aborts() -> bool:
    """By default NCCL's watchdog ends the process, and the program has nothing to catch."""
    handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING"))
    return handling not in ("0", "2") and not threads.blocks_host()


def _forget_numbers() -> list[Any]:
    for call in _numbered:
        call.line = b""
    _numbered.clear()
    _first_at.clear()
    return []


os.register_at_fork(after_in_child=_forget_numbers)
journal.restaters.append(_forget_numbers)  # a segment describes each call that it numbers
