"""`nccl`, served by gloo under NCCL's rules."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from ...agent import threads
from ...agent.devices import has_nccl
from ...agent.patching import before, named_arguments, wrap
from ...agent.probes.collectives import methods
from ...agent.probes.collectives.operators import Operator
from ...agent.probes.devices import gpus
from ...protocol.values import OpId
from .. import machine
from ..machine import CPU
from ..tensors import places, rules, unwaited
from . import arguments, completion, layouts, messages, splits

_CUDA = torch.device("cuda")
_native_device_types = dist.ProcessGroup._device_types.fget
_claimed: set[tuple[int, int]] = set()
_bound: dict[int, int] = {}  # by id() of the group, the device of `init_process_group(device_id=…)`
_gpu_only: set[int] = set()
_under_way: list[tuple[Any, OpId, int]] = []  # each asynchronous collective's future and GPU


class _NcclType(type):
    def __call__(cls, store: Any, rank: int, size: int, options: Any = None, device: Any = None) -> Any:
        arguments.is_nccl2 = cls is ProcessGroupNCCL2
        if source := getattr(options, "split_from", None):
            splits.meet(source)
        return dist.ProcessGroupGloo(store, rank, size, getattr(options, "_timeout", dist.default_pg_timeout))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, dist.ProcessGroupGloo)


class ProcessGroupNCCL(metaclass=_NcclType):
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, types.SimpleNamespace()
            self._timeout = c10d.default_pg_nccl_timeout


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """What `nccl` means from torch 2.15 on. torch binds each such group to a GPU as it makes it."""


def _new_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(original, args, kwargs)
    backend = str(given["backend"])
    if has_nccl(backend) and not machine.visible():
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    created = original(**given)
    group = created[0]
    if isinstance(group, dist.ProcessGroup):
        _adopt(group, has_nccl(backend) and "gloo" not in backend, group.bound_device_id if has_nccl(backend) else None)
        if id(group) in _bound and not getattr(given.get("backend_options"), "lazy_init", False):
            _connect(group, _bound[id(group)])
    return created


def _split(original: Callable[..., Any], parent: Any, ranks: list[int], /, **settings: Any) -> Any:
    if splits.source_of(parent) is None:
        return original(parent, ranks, **settings)
    group = splits.split(parent, ranks, settings["timeout"], settings["group_name"], settings.get("group_desc"))
    if group is not None:
        _adopt(group, id(parent) in _gpu_only, parent.bound_device_id)
    return group


def _adopt(group: Any, is_gpu_only: bool, device: torch.device | None) -> None:
    _forget(group)
    if is_gpu_only:
        _gpu_only.add(id(group))
        group._register_backend(places.CPU_DEVICE, dist.ProcessGroup.BackendType.NCCL, group._get_backend(_CUDA))
    if device is not None:
        _bound[id(group)] = device.index


def _forget(group: Any) -> None:
    """An earlier group may have had this address."""
    _gpu_only.discard(id(group))
    messages.forget(group)
    _bound.pop(id(group), None)
    _claimed.difference_update([claim for claim in _claimed if claim[0] == id(group)])


def _device_types(group: Any) -> list[torch.device]:
    return [_CUDA] if id(group) in _gpu_only else _native_device_types(group)


def _connect(group: Any, index: int) -> None:
    """NCCL refuses two ranks of one group on one GPU. Here the second to come is refused."""
    if (id(group), index) in _claimed:
        return
    identity = machine.uuid_of(machine.use(index, "an NCCL group", natively=True).number)
    owner = int(c10d._get_process_group_store(group).compare_set(f"devcheck/{identity}", "", str(group.rank())))
    if owner != group.rank():
        raise dist.DistBackendError(
            "NCCL error: ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            f"Duplicate GPU detected : rank {group.rank()} and rank {owner} both on CUDA device {index}"
        )
    _claimed.add((id(group), index))


def _look_at_tensors(*args: Any, **_: Any) -> None:
    """What Python passes without a tag is on the CPU. The buckets that C++ makes are not, and are let through."""
    with torch._C.DisableTorchFunction():
        rules.operands(args, {})


def _barrier(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = next((each for each in [*args, *kwargs.values()] if isinstance(each, dist.BarrierOptions)), None)
    options = options or dist.BarrierOptions()
    if id(group) in _gpu_only:
        used = [index for claimant, index in _claimed if claimant == id(group)]
        _connect(group, [*options.device_ids, *used, (c10d.get_rank() % len(machine.visible()))][0])
    options.device, options.device_ids = places.CPU_DEVICE, []
    unwaited.complete(id(group))
    unwaited.host_has_waited()
    return original(group, options)


def _check_parameters(
    original: Callable[..., Any], group: Any, tensors: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """DDP's C++ copies them into tensors of its own before any collective."""
    with torch._C.DisableTorchFunction():
        gpus.record_collective(places.device_name(tensors[0]) if tensors else None)
        if has_nccl(c10d._world.pg_map.get(group, ("",))[0]):
            _check_devices(group, rules.operands([tensors[:1]], {}))
    return original(group, tensors, *args, **kwargs)


def _check_devices(group: Any, given: list[rules.Operand]) -> None:
    for operand in given:
        index, bound = operand.place.index, _bound.get(id(group))
        if index == CPU and id(group) in _gpu_only:
            raise rules.refusal(RuntimeError, "No backend type associated with device type cpu", operand)
        if index != CPU and bound not in (None, index):
            if arguments.is_nccl2:
                message = f"Expected tensor on cuda:{bound} but found tensor on cuda:{index}"
                raise rules.refusal(RuntimeError, message, operand)
            message = f"Tensor found on device cuda:{index} but backend constrained to cuda:{bound}"
            raise rules.refusal(dist.DistBackendError, message, operand)
    if given and (index := rules.strict("", given).index) != CPU:
        _connect(group, index)


def serve(operator: Operator, args: tuple, op_id: OpId, run: Callable[..., Any]) -> Any:
    """Issue an operation of a group that has NCCL; `run` takes the arguments for gloo."""
    group = dist.ProcessGroup.unbox(args[operator.group_at])
    with torch._C.DisableTorchFunction():
        tensors = [] if operator.name.endswith("barrier") else operator.tensors(args)
        given = [rules.Operand(tensor, place, 0) for tensor in tensors if (place := places.of(tensor))]
        _check_devices(group, given)
        if not tensors or (given and given[0].place.index == CPU):
            return run(*args)
        reduction = operator.reduction(args)
        arguments.check(operator, args, tensors, reduction)
        completion.issue(operator, args, group, op_id)
        if operator.name in ("send", "recv"):
            return messages.serve(operator, args, op_id, run)
        result = layouts.serve(operator, args, tensors, reduction, run)
    _under_way[:] = [each for each in _under_way if not each[0].done()]
    if given and dict(zip(operator.names, args)).get("async_op", True):
        with contextlib.suppress(RuntimeError):  # a coalesced one has no future
            future = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).get_future()
            _under_way.append((future, op_id, given[0].place.index))
    return result


def finish_on(index: int) -> None:
    """Synchronising a GPU waits for its collectives, whether or not the program has waited for them."""
    for future, op_id, gpu in list(_under_way):
        if gpu == index and not future.done():
            threads.blocking(threads.current(), [op_id], None, future.wait)


def _wait(original: Callable[..., bool], work: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        return original(work, *args, **kwargs)
    except RuntimeError as error:
        if "FutureWrappingWork" not in str(error):  # which stands in for NCCL's, and takes no timeout
            raise
        return original(work)


def _destroy(original: Callable[..., Any], group: Any = None) -> Any:
    if group is None or group is c10d._world.default_pg:
        messages.flush()
        splits.counts.clear()
    return original(group)


def install() -> None:
    c10d._NCCL_AVAILABLE = True
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d.ProcessGroupNCCL2 = c10d.ProcessGroupNCCLLazy = ProcessGroupNCCL2
    c10d.default_pg_nccl_timeout = c10d.default_pg_nccl_timeout or dist.default_pg_timeout / 3
    c10d._shutdown_backend = lambda group: None
    wrap(dist.ProcessGroup, "split_group", _split)
    wrap(c10d, "_new_process_group_helper", _new_group)
    wrap(c10d, "destroy_process_group", _destroy)
    dist.destroy_process_group = c10d.destroy_process_group
    dist.ProcessGroup._device_types = property(_device_types)
    for name in methods.names():
        before(dist.ProcessGroup, name, _look_at_tensors)
    wrap(dist.ProcessGroup, "barrier", _barrier)
    wrap(dist, "_verify_params_across_processes", _check_parameters)
    wrap(dist, "_broadcast_coalesced", _check_parameters)
    wrap(dist.Work, "wait", _wait)
    os.register_at_fork(after_in_child=_under_way.clear)
