"""A distinct call of a collective, described once and then recorded by its number."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....protocol.collectives import CallRecord, RefusedRecord
from ....protocol.encoding import Record
from ....protocol.values import CallSite, OpId, Signature
from ... import failures, threads
from ...devices import Devices, has_nccl
from ...groups import Group
from ...threads import ThreadState, process
from ...writing.journal import journal, raised_by_signal_handler
from ..devices import gpus
from . import graphs, streams, unwaited

MOST_CALLS = 10_000  # past that, numbering starts again
_MAY_END_ALONE = ("send", "broadcast", "scatter", "reduce", "gather")  # NCCL buffers what is small

_numbered: list[Call] = []
_first_at: dict[int, int] = {}  # by the id of a call site


class Call:
    def __init__(
        self, group: Group, signature: Signature, call_site: CallSite, device: str | None, devices: Devices
    ) -> None:
        operation, on_gpu = signature.operation, has_nccl(group.backend) and device != "cpu"
        if on_gpu:  # NCCL has no tags
            signature = dataclasses.replace(signature, tag=0, aborts=_nccl_timeout_aborts())
        self.group, self.signature, self.call_site = group, signature, call_site
        self.serve = devices.serve_nccl if has_nccl(group.backend) else None
        self.is_message = operation in ("send", "recv")
        self.sync, self.may_end_alone = signature.sync, operation in _MAY_END_ALONE
        self._elements = 0 if call_site.purpose == "ddp-backward" else signature.count
        self._is_compared = group.compares_calls and not self.is_message
        self.line = b""  # the whole record of issuing it once more
        on_stream = on_gpu and not devices.is_virtual
        if self.is_message:
            self.sequence = group.sequence(operation, signature.peer, signature.tag, on_stream)
        else:
            self.sequence = group.sequence(on_stream=on_stream)
        self.route = self._route(device) if on_stream else None
        is_real = len(group.members) > 1 and not devices.is_virtual
        self.is_followed = is_real and unwaited.can_follow(signature, call_site, on_stream, device)
        if operation != "barrier":
            gpus.record_collective(device)
        if on_stream:
            process.stream_sequences.add(self.sequence.id)

    def _route(self, device: str | None) -> streams.Route:
        group = self.group
        of_pair = self.is_message and not group.serialises_messages
        communicator = (group.id, self.signature.peer if of_pair else None)
        index = (device or "").partition(":")[2]
        return streams.Route(group.name, communicator, int(index) if index else torch._C._cuda_getDevice())

    def _describe(self) -> bytes:
        if len(_numbered) >= MOST_CALLS:
            _forget_numbers()
        number = len(_numbered)
        # Calls that differ only in their shapes share a call site. The later ones give the number of the first.
        first = _first_at.setdefault(id(self.call_site), number)
        call_site = self.call_site if first == number else first
        journal.write(CallRecord(number, self.group.id, self.sequence.id, self.signature, call_site, bool(self.route)))
        self.line = b"%d\n" % number
        _numbered.append(self)
        return self.line

    def _record(self) -> list[OpId]:
        sequence = self.sequence
        with process.issuing:
            # gloo aborts within a call that does not match. NCCL does not, and a write costs a fifth of its launch.
            if self.line and self.route and journal.may_defer:
                journal.deferred.append(self.line)
            else:
                journal.append(self.line or self._describe())
            op_ids = [(sequence.id, sequence.count)]
            sequence.count += 1
            process.operations += 1
            process.elements += self._elements
        return op_ids

    def issue(self, state: ThreadState) -> list[OpId]:
        """Record it, before the backend has it. Empty under a graph's capture."""
        route = self.route
        if unwaited.pending:
            unwaited.settle()
        if route is None:
            op_ids = self._record()
            state.connecting = op_ids if self._is_compared else ()
            return op_ids
        if torch._C._cuda_isCurrentStreamCapturing():
            graphs.on_replay(self._replay)
            return []
        if not self.group.is_connected and (state.batch or not self.is_message):
            state.connecting = self.group.record_connection()
        op_ids = self._record()
        if state.batch:
            state.batch.add(self, op_ids, state.connecting)
        else:
            state.connecting = op_ids if self._is_compared or not op_ids[0][1] else state.connecting
            streams.launch(op_ids, route, self.may_end_alone, self.sync)
        return op_ids

    def _replay(self) -> list[OpId]:
        """A graph's branches run in any order, so its operations only follow what came before the replay."""
        assert self.route is not None
        op_ids = self._record()
        route = self.route._replace(communicator=(self.sequence.id,), is_replay=True)
        streams.launch(op_ids, route, marked=False, waited=False)
        return op_ids

    def run(self, state: ThreadState, op_ids: list[OpId], backend: Callable[..., Any], args: tuple) -> Any:
        """Hand an issued operation to the backend, which may refuse it."""
        if self.route is not None and not state.batch:
            state.launching = op_ids
        try:
            return backend(*args)
        except Exception as error:
            if op_ids and not raised_by_signal_handler(error):  # a handler runs once the operation is under way
                self._failed(state, op_ids, error)
            raise
        finally:
            state.launching = state.connecting = ()

    def _failed(self, state: ThreadState, op_ids: list[OpId], error: Exception) -> None:
        if _is_from_waiting(error):
            threads.record_failure([*op_ids, *state.connecting], error)
            return
        op_id = op_ids.pop()  # which takes it out of the streams' log too
        for collected in (state.issued, state.batch and state.batch.op_ids):
            if collected and collected[-1] == op_id:
                collected.pop()
        with process.issuing:
            self.sequence.count -= 1
            journal.write(RefusedRecord(op_id))


class Batch:
    """Operations that NCCL launches as one kernel, on the group's own communicator."""

    def __init__(self) -> None:
        self.op_ids: list[OpId] = []
        self._begun_ns = time.time_ns()
        self._calls: list[Call] = []
        self._connecting: list[OpId] = []  # of the group, which `nccl2` leaves until the launch

    def add(self, call: Call, op_ids: list[OpId], connecting: Sequence[OpId]) -> None:
        self.op_ids += op_ids
        self._connecting += connecting
        self._calls.append(call)

    def launch(self, state: ThreadState) -> None:
        if self.op_ids and (route := self._calls[0].route):
            route = route._replace(communicator=(self._calls[0].group.id, None), is_batch=True)
            marked = any(call.may_end_alone for call in self._calls)
            streams.launch(self.op_ids, route, marked, all(call.sync for call in self._calls), self._begun_ns)
            state.launching = self.op_ids
            state.connecting = self._connecting + [each for each in self.op_ids if each[1] == 0]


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


def _forget_numbers() -> list[Record]:
    for call in _numbered:
        call.line = b""
    _numbered.clear()
    _first_at.clear()
    return []


os.register_at_fork(after_in_child=_forget_numbers)
journal.restaters.append(_forget_numbers)  # a segment describes each call that it numbers
