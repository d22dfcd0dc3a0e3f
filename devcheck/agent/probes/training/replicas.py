"""Which models are data-parallel replicas. What is sampled of them is digests only, compared outside the job."""

from __future__ import annotations

import dataclasses
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ....protocol.encoding import Record
from ....protocol.training import ReplicaRecord, WeightsRecord
from ....protocol.values import Stack
from ... import groups, objects, stacks
from ...patching import after_import, before, wrap
from ...threads import process
from ...writing.journal import contained, journal
from ..collectives import graphs
from . import digests, readback
from .digests import is_plain

WEIGHED_FORWARDS = range(1, 4)

# Called with a replica and the inputs of a forward in training, and with a replica and that forward's output.
on_forward: list[Callable[[Replica, Any], None]] = []
on_output: list[Callable[[Replica, Any], None]] = []


def is_sampled(count: int) -> bool:
    """Every one at first, where most of these faults begin, then ever fewer."""
    return count % (1 if count < 24 else 8 if count < 128 else 32 if count < 1024 else 256) == 0


class Replica:
    """A model that this rank trains together with a group. This class is for a sharded one, which is not compared."""

    def __init__(self, model: Any, group: groups.Group) -> None:
        self.model, self.group = weakref.ref(model), group
        self.number = sum(other.group is group for other in known)
        self.reduced = {id(parameter) for parameter in self.parameters().values() if parameter.requires_grad}
        self.forwards = self.optimizers = 0
        self.joins = 0  # after each `Join`, the ranks have counted different numbers of steps
        self.synced = True  # its last forward was outside `no_sync`
        self.unsynced_at: Stack = ()  # or else it was here, if the step is sampled
        known.append(self)
        journal.write(ReplicaRecord(group.id, self.number, is_sharded=type(self) is Replica))

    def parameters(self) -> dict[str, Any]:
        """Those that must be the same on every rank."""
        return {}

    def is_bypassed(self, forwards_before: int) -> bool:
        return False

    @property
    def is_hooked(self) -> bool:
        return bool(getattr(self.model(), "_comm_hooks", None))


def write_later(make: Callable[[], Record]) -> None:
    """`make` is called once the values that it reads have come from the GPU."""

    def write() -> None:
        with digests.unseen():
            journal.write(make())

    readback.then(write)


class Wrapped(Replica):
    """By DDP."""

    def __init__(self, wrapper: Any, group: groups.Group) -> None:
        self.inner, self.ignored = weakref.ref(wrapper.module), wrapper.parameters_to_ignore
        super().__init__(wrapper, group)

    def parameters(self) -> dict[str, Any]:
        # A wrapper that is dropped after use has done its job. One that is dropped unused was meant to be used.
        return self.inner_parameters() if self.model() is not None or not self.forwards else {}

    def inner_parameters(self) -> dict[str, Any]:
        named = objects.parameters_of(self.inner())
        return {name: each for name, each in named.items() if name not in self.ignored and is_plain(each)}

    def is_bypassed(self, forwards_before: int) -> bool:
        return self.forwards == forwards_before


class Unwrapped(Replica):
    """Parameters of one optimizer: the program all-reduces their gradients, or tensor parallelism leaves them whole."""

    def __init__(self, optimizer: Any, group: groups.Group, parameters: dict[str, Any]) -> None:
        self._parameters = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
        super().__init__(optimizer, group)

    def parameters(self) -> dict[str, Any]:
        return {name: parameter for name, held in self._parameters.items() if (parameter := held()) is not None}


known: list[Replica] = []
os.register_at_fork(after_in_child=known.clear)


def install() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "__init__", _constructed)
    before(ddp, "_pre_forward", _ddp_forward)
    before(ddp, "_post_forward", _output)
    after_import("torch.distributed.algorithms.join", lambda module: before(module.Join, "__exit__", _joined))
    after_import("torch.distributed.fsdp", _watch_fsdp1)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_state", _watch_fsdp2)


def _joined(join: Any, /, *_: Any) -> None:
    for replica in filter(None, map(_of, join._joinables)):
        replica.joins += 1


def _watch_fsdp1(module: Any) -> None:
    def observe(model: Any, /, *args: Any, **kwargs: Any) -> None:
        if model._is_root:
            _sharded_forward(model, lambda: model.process_group, (args, kwargs))

    before(module.FullyShardedDataParallel, "forward", observe)


def _watch_fsdp2(module: Any) -> None:
    def observe(state: Any, model: Any, args: Any, kwargs: Any) -> None:
        if state._is_root:
            _sharded_forward(model, lambda: _data_parallel_group(state), (args, kwargs))

    before(module.FSDPState, "_pre_forward", observe)
    before(module.FSDPState, "_post_forward", lambda _, model, inputs, output: _output(model, output))


def _data_parallel_group(root: Any) -> Any:
    """The mesh may have a tensor-parallel dimension too, along which ranks rightly see the same batch."""
    for state in root._state_ctx.all_states:
        for sharded in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            return getattr(sharded.mesh_info, "shard_process_group", None)
    return None


def latest() -> Replica | None:
    return next((replica for replica in reversed(known) if replica.model() is not None), None)


def trained_by(optimizer: Any) -> Replica | None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for replica in reversed(known):
        parameters = replica.parameters() or objects.parameters_of(replica.model())
        if not held.isdisjoint(map(id, parameters.values())):
            return replica
    return None


def _of(model: Any) -> Replica | None:
    return next((replica for replica in reversed(known) if replica.model() is model), None)


def _constructed(original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _enrol(Wrapped, model, model.process_group)


@contained
def _enrol(kind: type[Replica], model: Any, process_group: Any) -> Replica | None:
    group = groups.find(process_group)
    with digests.unseen():
        return kind(model, group) if group is not None and len(group.members) > 1 else None


def _ddp_forward(model: Any, /, *args: Any, **kwargs: Any) -> None:
    replica = None if torch.compiler.is_compiling() or not torch.is_grad_enabled() else _of(model)
    if replica:
        replica.synced = model.require_backward_grad_sync
        replica.unsynced_at = stacks.user_stack() if not replica.synced and is_sampled(process.steps) else ()
        if replica.forwards in WEIGHED_FORWARDS and not graphs.is_capturing():
            _weigh(replica)
        _forward(replica, model.module, (args, kwargs))  # Lightning leaves the wrapper itself in eval mode


def _weigh(replica: Replica) -> None:
    """For ranks that step no optimizer. Counted by the group's collectives, as one rank may run an extra forward."""
    with digests.unseen():
        parameters = replica.parameters()
        values = digests.of_each(list(parameters.values()))
    group = replica.group
    record = WeightsRecord(group.id, replica.number, "", group.collectives, stacks.user_stack(), list(parameters))
    write_later(lambda: dataclasses.replace(record, before=values()))


def _sharded_forward(model: Any, process_group: Callable[[], Any], inputs: Any) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and torch._C._current_graph_task_id() == -1:
        replica = _of(model) or _enrol(Replica, model, process_group())
        if replica:
            _forward(replica, model, inputs)


def _forward(replica: Replica, model: Any, inputs: Any) -> None:
    if model.training:
        process.forwards += 1
        for observe in on_forward:
            observe(replica, inputs)
    replica.forwards += 1


def _output(model: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (replica := _of(model)):
        for observe in on_output:
            observe(replica, output)
