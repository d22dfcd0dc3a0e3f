"""Which models are data-parallel replicas, and samples of their forwards: digests only, compared outside the job."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import digests, graphs, groups, readback, stacks
from .digests import is_plain
from .journal import contained, journal
from .patching import after_import, before, wrap

WEIGHED_FORWARDS = range(1, 4)
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook", "ddp_comm_hooks.quantization_hooks")


def is_sampled(count: int) -> bool:
    """Every one at first, where most of these faults begin, then ever fewer."""
    return count % (1 if count < 24 else 8 if count < 128 else 32 if count < 1024 else 256) == 0


class Replica:
    """A model that this rank trains together with a group. As it is, a sharded one, with no parameter to compare."""

    def __init__(self, model: Any, group: groups.Group) -> None:
        self.model, self.group = weakref.ref(model), group
        self.number = sum(other.group is group for other in known)
        self.reduced = {id(parameter) for parameter in self.parameters().values() if parameter.requires_grad}
        self.forwards = self.optimizers = 0
        self.synced = True  # its last forward was outside `no_sync`
        self.is_exempt = False
        known.append(self)

    def parameters(self) -> dict[str, Any]:
        """Those that must be the same on every rank."""
        return {}

    def is_bypassed(self, forwards_before: int) -> bool:
        return False

    def write(self, kind: str, series: str, count: int, **fields: Any) -> None:
        """A field may be a function, which gives its value once that has come from the GPU."""
        fields.update(group=self.group.id, series=f"{self.number} {series}", count=count, frames=stacks.user_stack())

        def write() -> None:
            with torch._C.DisableTorchFunction():
                journal.write(kind, **{name: value() if callable(value) else value for name, value in fields.items()})

        readback.then(write)

    def exempt(self) -> None:
        """Its parameters are meant to differ for a while."""
        if not self.is_exempt:
            self.is_exempt = True
            journal.write("exempt", group=self.group.id, model=self.number)


class Wrapped(Replica):
    """By DDP."""

    def __init__(self, wrapper: Any, group: groups.Group) -> None:
        self.inner, self.ignored = weakref.ref(wrapper.module), wrapper.parameters_to_ignore
        super().__init__(wrapper, group)

    def parameters(self) -> dict[str, Any]:
        # A wrapper that is dropped after use has done its job. One that is dropped unused was meant to be used.
        module = self.inner() if self.model() is not None or not self.forwards else None
        named = module.named_parameters() if module is not None else ()
        return {name: each for name, each in named if name not in self.ignored and is_plain(each)}

    def is_bypassed(self, forwards_before: int) -> bool:
        return self.forwards == forwards_before


class AveragedByHand(Replica):
    """The parameters of one optimizer whose gradients the program all-reduces itself."""

    def __init__(self, optimizer: Any, group: groups.Group, parameters: dict[str, Any]) -> None:
        self._parameters = {name: weakref.ref(parameter) for name, parameter in parameters.items()}
        super().__init__(optimizer, group)

    def parameters(self) -> dict[str, Any]:
        return {name: parameter for name, held in self._parameters.items() if (parameter := held()) is not None}


known: list[Replica] = []
_loaded: list[Any] = []  # the digest of a DataLoader's latest batch, if a sampled forward is next
os.register_at_fork(after_in_child=known.clear)


def install() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "__init__", _constructed)
    before(ddp, "_pre_forward", _ddp_forward)
    before(ddp, "register_comm_hook", _hooked)
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    after_import("torch.distributed.algorithms.model_averaging.averagers", _watch_averagers)
    after_import("torch.distributed.fsdp", _watch_fsdp1)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_state", _watch_fsdp2)


def _next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
    """Ranks may give the model the same input, and differ in the targets that only the loss sees."""
    _loaded.clear()
    batch = original(iterator)
    if torch.is_grad_enabled() and any(is_sampled(replica.forwards) for replica in known):
        _digest_loaded(batch)
    return batch


@contained
def _digest_loaded(batch: Any) -> None:
    if not graphs.is_capturing():
        with torch._C.DisableTorchFunction():
            _loaded[:] = [digests.of_batch(batch)]


def _watch_averagers(module: Any) -> None:
    for averager in module.ModelAverager.__subclasses__():
        before(averager, "average_parameters", _exempt_all)


def _exempt_all(*_: Any, **__: Any) -> None:
    for replica in known:
        replica.exempt()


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


def _data_parallel_group(root: Any) -> Any:
    """The mesh may have a tensor-parallel dimension too, along which ranks rightly see the same batch."""
    for state in root._state_ctx.all_states:
        for sharded in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            return getattr(sharded.mesh_info, "shard_process_group", None)
    return None


def latest() -> Replica | None:
    return next((replica for replica in reversed(known) if replica.model() is not None), None)


def _of(model: Any) -> Replica | None:
    return next((replica for replica in reversed(known) if replica.model() is model), None)


def _constructed(original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _enrol(Wrapped, model, model.process_group)


@contained
def _enrol(kind: type[Replica], model: Any, process_group: Any) -> Replica | None:
    group = groups.find(process_group)
    return kind(model, group) if group is not None and len(group.members) > 1 else None


def _hooked(model: Any, state: Any = None, hook: Any = None) -> None:
    replica = _of(model)
    if replica and not str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS):
        replica.exempt()


def notice_collective(tensors: list[Any]) -> None:
    """A program that all-reduces the parameters, copies of them or all of them in one vector does local SGD."""
    addresses = {tensor.data_ptr() for tensor in tensors if is_plain(tensor) and tensor.numel()}
    shapes = {tuple(tensor.shape) for tensor in tensors if tensor.numel() > 2}
    for replica in known:
        own = replica.parameters().values()
        alike = {(sum(each.numel() for each in own),), *(tuple(each.shape) for each in own if each.dim() > 1)}
        if any(each.data_ptr() in addresses for each in own) or (
            shapes & alike and not (replica.synced and replica.forwards)
        ):
            replica.exempt()


def _ddp_forward(model: Any, /, *args: Any, **kwargs: Any) -> None:
    replica = None if torch.compiler.is_compiling() or not torch.is_grad_enabled() else _of(model)
    if replica:
        if model._join_config.enable:
            replica.exempt()
        replica.synced = model.require_backward_grad_sync
        if replica.forwards in WEIGHED_FORWARDS and not replica.is_exempt and not graphs.is_capturing():
            _weigh(replica)
        _forward(replica, model.module, (args, kwargs))  # Lightning leaves the wrapper itself in eval mode


def _weigh(replica: Replica) -> None:
    """For ranks that step no optimizer. Counted by the group's collectives, as one rank may run an extra forward."""
    position = sum(lane.count for key, lane in replica.group.lanes.items() if len(key) == 1)
    with torch._C.DisableTorchFunction():
        parameters = replica.parameters()
        values = digests.of_each(list(parameters.values()))
    replica.write("weights", "weights", position, names=list(parameters), before=values)


def _sharded_forward(model: Any, process_group: Callable[[], Any], inputs: Any) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and torch._C._current_graph_task_id() == -1:
        replica = _of(model) or _enrol(Replica, model, process_group())
        if replica:
            _forward(replica, model, inputs)


def _forward(replica: Replica, model: Any, inputs: Any) -> None:
    count = replica.forwards
    replica.forwards += 1
    if model.training and is_sampled(count) and not graphs.is_capturing():
        with torch._C.DisableTorchFunction(), torch.no_grad():
            digest = digests.of_batch(inputs)
        if digest is not None:
            replica.write("batch", "batches", count, digest=digest, loaded=next(iter(_loaded), None))
