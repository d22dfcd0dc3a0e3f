"""Samples of what data-parallel replicas must agree on, or must not: digests only, compared outside the job."""

from __future__ import annotations

import ctypes
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import groups, naming, stacks
from .journal import contained, journal
from .patching import after_import, before, wrap

MOST_ELEMENTS = 4_096  # of each tensor of a batch
MOST_TENSORS = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook", "ddp_comm_hooks.quantization_hooks")


def is_sampled(count: int) -> bool:
    """Every one at first, where most of these faults begin, then ever fewer."""
    return count % (1 if count < 24 else 8 if count < 128 else 32 if count < 1024 else 256) == 0


class Replica:
    """A model that this rank trains together with a group."""

    def __init__(self, model: Any, group: groups.Group) -> None:
        self.model, self.group = weakref.ref(model), group
        self.number = sum(other.group is group for other in _replicas)
        self.reduced = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
        self.forwards = self.optimizers = 0
        self.synced = True  # its last forward was outside `no_sync`
        self.is_exempt = False

    def write(self, kind: str, series: str, count: int, **fields: Any) -> None:
        frames = stacks.user_stack()
        journal.write(kind, group=self.group.id, series=f"{self.number} {series}", count=count, frames=frames, **fields)

    def exempt(self) -> None:
        """Its parameters are meant to differ for a while."""
        if not self.is_exempt:
            self.is_exempt = True
            journal.write("exempt", group=self.group.id, model=self.number)

    def parameters(self, optimizer: Any) -> dict[str, Any]:
        model = self.model()
        if not hasattr(model, "parameters_to_ignore"):  # sharded, or gone
            return {}
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return {
            name: parameter
            for name, parameter in model.module.named_parameters()  # type: ignore[union-attr]
            if id(parameter) in stepped and name not in model.parameters_to_ignore and _is_plain(parameter)  # type: ignore[union-attr]
        }


class Stepping:
    """One optimizer's steps on one replica."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.series, self.count = replica, f"optimizer {replica.optimizers}", 0
        self.forwards = 0  # of the replica, at the last step
        self.sample: dict[str, Any] | None = None
        replica.optimizers += 1


_replicas: list[Replica] = []
_steppings: dict[int, tuple[weakref.ref, int, list[Stepping]]] = {}
os.register_at_fork(after_in_child=_replicas.clear)


def install() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap(ddp, "__init__", _constructed)
    before(ddp, "_pre_forward", _ddp_forward)
    before(ddp, "register_comm_hook", _hooked)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    after_import("torch.distributed.algorithms.model_averaging.averagers", _watch_averagers)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_state", _watch_fsdp)


def _watch_averagers(module: Any) -> None:
    for averager in module.ModelAverager.__subclasses__():
        before(averager, "average_parameters", _exempt_all)


def _exempt_all(*_: Any, **__: Any) -> None:
    for replica in _replicas:
        replica.exempt()


def _watch_fsdp(module: Any) -> None:
    before(module.FSDPState, "_pre_forward", _fsdp_forward)


def latest() -> Replica | None:
    return next((replica for replica in reversed(_replicas) if replica.model() is not None), None)


def _of(model: Any) -> Replica | None:
    return next((replica for replica in reversed(_replicas) if replica.model() is model), None)


def _constructed(original: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    _enrol(model, model.process_group)


@contained
def _enrol(model: Any, process_group: Any) -> Replica | None:
    group = groups.find(process_group)
    if group is None or len(group.members) < 2:
        return None
    _replicas.append(Replica(model, group))
    return _replicas[-1]


def _hooked(model: Any, state: Any = None, hook: Any = None) -> None:
    replica = _of(model)
    if replica and not str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS):
        replica.exempt()


def notice_collective(tensors: list[Any]) -> None:
    """A program that all-reduces the parameters, copies of them or all of them in one vector does local SGD."""
    addresses = {tensor.data_ptr() for tensor in tensors if _is_plain(tensor) and tensor.numel()}
    shapes = {tuple(tensor.shape) for tensor in tensors if tensor.numel() > 2}
    for replica in _replicas:
        model = replica.model()
        own = [each for each in model.parameters() if _is_plain(each)] if model is not None else []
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
        _forward(replica, model.module, (args, kwargs))  # Lightning leaves the wrapper itself in eval mode


def _fsdp_forward(state: Any, model: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not state._is_root or torch._C._current_graph_task_id() != -1:
        return
    replica = _of(model)
    if replica is None:
        # On a mesh of more dimensions, tensor-parallel ranks rightly see the same batch.
        mesh = next((each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh")), None)
        replica = _enrol(model, mesh.get_group()) if mesh is not None and mesh.ndim == 1 else None
    if replica and torch.is_grad_enabled():
        _forward(replica, model, (args, kwargs))


def _forward(replica: Replica, model: Any, inputs: Any) -> None:
    count = replica.forwards
    replica.forwards += 1
    if model.training and is_sampled(count):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            tensors = [tensor for tensor, _ in zip(_tensors_in(inputs, 5), range(MOST_TENSORS))]
            if tensors:
                replica.write("batch", "batches", count, digest=_digest(b"".join(map(_some_bytes, tensors))))


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if _is_plain(value) and value.numel():
            yield value
    elif depth and not naming.is_module(value):
        is_sequence = isinstance(value, (list, tuple))
        parts = (
            value
            if is_sequence
            else value.values()
            if isinstance(value, Mapping)
            else dict(naming.members(value)).values()
        )
        for part in parts:
            yield from _tensors_in(part, depth - 1)


def _is_plain(tensor: Any) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not wraps and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def _some_bytes(tensor: Any) -> bytes:
    flat = tensor.detach().reshape(-1)
    spread = flat[:: len(flat) // MOST_ELEMENTS | 1][: 2 * MOST_ELEMENTS].resolve_conj().contiguous().cpu()
    return ctypes.string_at(spread.data_ptr(), spread.numel() * spread.element_size())


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=4).digest(), "little")


def _digests(tensors: list[Any]) -> list[int]:
    """Of the sum of each one's bits. Unlike a sum of floats, that is the same on any hardware and in any order."""
    sums: dict[Any, list[tuple[int, Any]]] = {}
    for at, tensor in enumerate(tensors):
        if tensor is not None and _is_plain(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            bits = real.detach().view(_INTEGERS[real.element_size()])
            sums.setdefault((bits.device, bits.dtype), []).append((at, bits.sum(dtype=bits.dtype)))
    digests = [0] * len(tensors)
    for found in sums.values():
        for (at, _), total in zip(found, torch.stack([total for _, total in found]).tolist()):
            digests[at] = _digest(b"%d" % total)
    return digests


def _steppings_of(optimizer: Any) -> list[Stepping]:
    known = _steppings.get(id(optimizer))
    if known is None or known[0]() is not optimizer or known[1] != len(_replicas):
        steppings = [Stepping(replica) for replica in _replicas if replica.parameters(optimizer)]
        known = _steppings[id(optimizer)] = (weakref.ref(optimizer), len(_replicas), steppings)
    return known[2]


def _is_capturing() -> bool:
    """Reading a value would break the capture of a CUDA graph."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contained
def _before_step(optimizer: Any, *_: Any) -> None:
    for stepping in _steppings_of(optimizer) if _replicas and not _is_capturing() else ():
        if is_sampled(stepping.count) and not stepping.replica.is_exempt:
            with torch._C.DisableTorchFunction():
                parameters = stepping.replica.parameters(optimizer)
                stepping.sample = {"names": list(parameters), "before": _digests(list(parameters.values()))}


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    """Lightning runs forward and backward inside the step, so gradients are looked at here."""
    for stepping in _steppings_of(optimizer) if _replicas and not _is_capturing() else ():
        replica, sample, stepping.sample = stepping.replica, stepping.sample, None
        wrapped = replica.forwards > stepping.forwards
        if not getattr(replica.model(), "require_backward_grad_sync", True):  # a step under `no_sync`
            replica.exempt()
        if sample is not None:
            with torch._C.DisableTorchFunction():
                parameters = list(replica.parameters(optimizer).values())
                sample.update(
                    after=_digests(parameters),
                    gradients=_digests([parameter.grad for parameter in parameters]),
                    unreduced=[at for at, parameter in enumerate(parameters) if id(parameter) not in replica.reduced],
                    rates=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
                )
            replica.write("step", stepping.series, stepping.count, wrapped=wrapped, synced=replica.synced, **sample)
        stepping.count, stepping.forwards = stepping.count + 1, replica.forwards
