"""Samples of each replica's parameters and gradients around the steps of an optimizer."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import digests, graphs, naming, replicas
from .digests import is_plain
from .groups import Group
from .journal import contained, journal
from .replicas import AveragedByHand, Replica, Wrapped


class Stepping:
    """One optimizer's steps on one replica."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.series, self.count = replica, f"optimizer {replica.optimizers}", 0
        self.forwards = 0  # of the replica, at the last step
        self.sample: dict[str, Any] | None = None
        replica.optimizers += 1


_steppings: dict[int, tuple[weakref.ref, int, list[Stepping]]] = {}


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def mark_reduced(tensors: list[Any], group: Group) -> None:
    """The storage is shared by `.grad` and `.grad.data`, and unlike its address, its mark ends with it."""
    for tensor in tensors:
        if is_plain(tensor):
            tensor.untyped_storage()._reduced_over = group


def _reduced_over(gradient: Any) -> Group | None:
    """A part of what was reduced may be this rank's shard."""
    is_whole = is_plain(gradient) and gradient.nbytes == gradient.untyped_storage().nbytes()
    return getattr(gradient.untyped_storage(), "_reduced_over", None) if is_whole else None


def _held_by(optimizer: Any) -> dict[int, Any]:
    return {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}


def _stepped(replica: Replica, optimizer: Any) -> dict[str, Any]:
    held = _held_by(optimizer)
    return {name: parameter for name, parameter in replica.parameters().items() if id(parameter) in held}


def _look_outside_ddp(optimizer: Any) -> None:
    """Parameters whose gradients the program all-reduces are replicas too. Others may be each rank's own."""
    outside = {key: each for key, each in _held_by(optimizer).items() if each.grad is not None and is_plain(each)}
    wrappers = [replica.model() for replica in replicas.known if isinstance(replica, Wrapped)]
    inside = [each for replica in replicas.known for each in replica.parameters().values()]
    inside += [each for wrapper in wrappers if wrapper is not None for each in wrapper.parameters()]
    has_inside = bool([outside.pop(id(each)) for each in inside if id(each) in outside])
    groups = {key: _reduced_over(each.grad) for key, each in outside.items()}
    if not has_inside and not any(groups.values()):
        return
    by_group: dict[Group | None, dict[str, Any]] = {}
    for name, parameter in naming.parameters_in_reach(sys._getframe()) if outside else ():
        if outside.pop(id(parameter), None) is not None:
            by_group.setdefault(groups[id(parameter)], {})[name] = parameter
    for group, parameters in by_group.items():
        if group is not None and len(group.members) > 1:
            AveragedByHand(optimizer, group, parameters)
        elif has_inside:
            text = f"`{next(iter(parameters))}` is trained outside DDP, which does not average its gradient"
            journal.write("notice", text=text + ": devcheck takes it for each rank's own, and does not compare it")


def _steppings_of(optimizer: Any) -> list[Stepping]:
    if torch.compiler.is_compiling() or graphs.is_capturing():
        return []
    known = _steppings.get(id(optimizer))
    is_new = known is None or known[0]() is not optimizer
    if known is None or is_new or known[1] != len(replicas.known):
        with torch._C.DisableTorchFunction():
            if is_new:
                _look_outside_ddp(optimizer)
            going = {each.replica: each for each in known[2]} if known and not is_new else {}
            steppings = [going.get(each) or Stepping(each) for each in replicas.known if _stepped(each, optimizer)]
        known = _steppings[id(optimizer)] = (weakref.ref(optimizer), len(replicas.known), steppings)
    return known[2]


@contained
def _before_step(optimizer: Any, *_: Any) -> None:
    for stepping in _steppings_of(optimizer):
        if replicas.is_sampled(stepping.count) and not stepping.replica.is_exempt:
            with torch._C.DisableTorchFunction():
                parameters = _stepped(stepping.replica, optimizer)
                stepping.sample = {"names": list(parameters), "before": digests.of_each(list(parameters.values()))}


def _rates(optimizer: Any) -> Callable[[], list[float]]:
    rates = [digests.of_number(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    return lambda: [rate() for rate in rates]


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    """Lightning runs forward and backward inside the step, so gradients are looked at here."""
    for stepping in _steppings_of(optimizer):
        replica, sample, stepping.sample = stepping.replica, stepping.sample, None
        if not getattr(replica.model(), "require_backward_grad_sync", True):  # a step under `no_sync`
            replica.exempt()
        if sample is not None:
            with torch._C.DisableTorchFunction():
                parameters = list(_stepped(replica, optimizer).values())
                sample.update(
                    after=digests.of_each(parameters),
                    gradients=digests.of_each([parameter.grad for parameter in parameters]),
                    unreduced=[at for at, parameter in enumerate(parameters) if id(parameter) not in replica.reduced],
                    rates=_rates(optimizer),
                    wrapped=not replica.is_bypassed(stepping.forwards),
                )
            replica.write(
                "step", stepping.series, stepping.count, synced=replica.synced, forwards=replica.forwards, **sample
            )
        stepping.count, stepping.forwards = stepping.count + 1, replica.forwards
