"""Hands the job's parameters and buffers to the baseline, however they are sharded."""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..agent import objects
from ..agent.patching import before
from . import exchange

_modules: dict[int, tuple[weakref.ref, tuple]] = {}  # those that hold tensors: each is the Nth of its class
_kinds: collections.Counter[str] = collections.Counter()
_unshared: set[int] = set()
_roots: dict[int, weakref.ref] = {}  # the modules that have been called from outside any other


def _enrol(module: Any, /, *_: Any, **__: Any) -> None:
    known = _modules.get(id(module))
    if (known is None or known[0]() is not module) and not exchange.progress.is_over:
        _kinds[kind := type(module).__name__] += 1
        _modules[id(module)] = weakref.ref(module), (kind, _kinds[kind])
        _unshared.add(id(module))


def _enrol_copy(module: Any, state: dict[str, Any]) -> None:
    if state.get("_parameters") or state.get("_buffers"):
        _enrol(module)


def _is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _is_flat_shard(parameter: Any) -> bool:
    """Of FSDP1. The ranks' pieces follow each other, and then come padding and any further replicas."""
    return getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False)


def is_whole(tensor: Any) -> bool:
    return not _is_dtensor(tensor) and not _is_flat_shard(tensor)


def whole(tensor: Any) -> Any:
    """Every rank must ask, as a DTensor gathers its shards."""
    with torch._C._EnableTorchFunction():  # which a virtual GPU's collectives need
        tensor = tensor.detach().full_tensor() if _is_dtensor(tensor) else tensor.detach()
    return tensor.to_dense() if tensor.is_sparse else tensor


def give(key: tuple, tensor: Any, parameter: Any) -> None:
    """`tensor` is the parameter or its gradient."""
    value = None if tensor is None else whole(tensor)
    if value is not None and (_is_flat_shard(parameter) or exchange.rank() == 0):
        exchange.put(key, value.cpu())


def take(key: tuple, like: Any) -> Any:
    """The job's value in the shape of `like` and on its device. None if it has none, or one of another size."""
    parts = exchange.get(key)
    flat = torch.cat([each.flatten() for each in parts]) if len(parts) > 1 else parts[0].flatten() if parts else None
    if flat is None or flat.numel() < like.numel() or (len(parts) == 1 and flat.numel() > like.numel()):
        return None
    return flat[: like.numel()].view(like.shape).to(like.device)


def overwrite(target: Any, value: Any) -> None:
    local = target.to_local() if _is_dtensor(target) else target  # with one rank, that is all of it
    if not local.is_sparse:
        local.data.copy_(value)


def _tensors(module: Any, key: tuple, registry: str) -> Iterator[tuple[tuple, Any]]:
    for name, tensor in getattr(module, registry).items():
        is_kept = name not in module._non_persistent_buffers_set and not torch.nn.parameter.is_lazy(tensor)
        if tensor is not None and is_kept and not tensor.is_meta:
            yield (*key, name), tensor


def share_initial(called: Any) -> None:
    """Before a module's first forward. Shards are gathered only for `called`, which all ranks call together."""
    _roots[id(called)] = weakref.ref(called)
    inside = set(map(id, called.modules())) if _unshared else set()
    for number in list(filter(_unshared.__contains__, _modules)):
        held, key = _modules[number]
        registries = ("_parameters", "_buffers") if (module := held()) is not None else ()
        tensors = [each for registry in registries for each in _tensors(module, key, registry)]
        if number not in inside and not all(is_whole(each) for _, each in tensors):
            continue
        _unshared.discard(number)
        for name, tensor in tensors:
            if not exchange.IS_BASELINE:
                give(("initial", *name), tensor, tensor)
            elif (value := take(("initial", *name), tensor)) is not None:
                overwrite(tensor, value)


def each_of(registry: str) -> Iterator[tuple[tuple, Any]]:
    """The `_parameters` or `_buffers` of all modules, with their keys."""
    for held, key in list(_modules.values()):
        if (module := held()) is not None:
            yield from _tensors(module, key, registry)


def names() -> Callable[[Any], str]:
    """Gives a tensor's name within the largest module that holds it, less the wrappers' part of that name."""
    found: dict[int, str] = {}
    called = [module for held in _roots.values() if (module := held()) is not None]
    for root in sorted(called, key=lambda each: len(list(each.modules()))):
        tensors = [*objects.parameters_of(root).items(), *root.named_buffers()]
        found.update({id(tensor): name for name, tensor in tensors})
    wrappers = ("module", "_fsdp_wrapped_module", "_orig_mod", "_forward_module")
    return lambda tensor: ".".join(part for part in found.get(id(tensor), "").split(".") if part not in wrappers)


def install() -> None:
    for name in ("register_parameter", "register_buffer"):
        before(torch.nn.Module, name, _enrol)
    before(torch.nn.Module, "__setstate__", _enrol_copy)
