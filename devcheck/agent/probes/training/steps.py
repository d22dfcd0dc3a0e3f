"""Samples of each replica's parameters and gradients around the steps of an optimizer."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ....protocol.processes import NoticeRecord
from ....protocol.training import EndRecord, StepRecord
from ....protocol.values import Stack
from ... import groups, hooks, objects, stacks
from ...groups import Group
from ...threads import process
from ...writing.journal import contained, journal
from ..collectives import graphs
from . import digests, replicas
from .digests import is_plain
from .replicas import Replica, Unwrapped, Wrapped

MOST_EXTRA_SAMPLES = 64
MOST_UNENDED = 16  # a program may make a new optimizer for each batch


class Stepping:
    """One optimizer's steps on one replica."""

    def __init__(self, replica: Replica, parameters: dict[str, Any]) -> None:
        self.replica, self._number, self.count = replica, replica.optimizers, 0
        replica.optimizers += 1
        self.forwards = 0  # of the replica, at the last step
        self.before: Callable[[], list[int]] | None = None  # the digests of a step that is being sampled
        self._joins, self._extra_samples = replica.joins, 0
        self._exchanges: collections.Counter[int] = collections.Counter()  # how often each size has been seen
        self._trained = [(name, weakref.ref(each)) for name, each in parameters.items() if each.numel()]
        self._largest = max(each.numel() for each in parameters.values())
        self._glimpses: dict[str, tuple[int, Any]] = {}  # by name: the step, and a few elements as they were after it
        self._elements_at_begin = self._elements_at_end = process.elements  # of the last step
        self.frames: Stack = ()

    @property
    def series(self) -> str:
        return f"optimizer {self._number}" + f" after join {self._joins}" * bool(self._joins)

    def begin(self) -> bool:
        """Whether to sample this step."""
        if self._joins != self.replica.joins:
            self._joins, self.count, self._glimpses = self.replica.joins, 0, {}
        return self._follows_exchange() or replicas.is_sampled(self.count)

    def _follows_exchange(self) -> bool:
        """Large collectives may have averaged the replicas, which only the very next step can show.

        Of the steps that follow equally many elements, the 1st, 2nd, 4th, 8th and so on are sampled.
        """
        moved, self._elements_at_begin = process.elements - self._elements_at_begin, process.elements
        if moved < self._largest or self._extra_samples >= MOST_EXTRA_SAMPLES:
            return False
        self._exchanges[moved] += 1
        is_due = self._exchanges[moved] & (self._exchanges[moved] - 1) == 0
        self._extra_samples += is_due
        return is_due

    def end(self) -> None:
        """Any step may be the last, and the program may then free or change the model. So each leaves a glimpse."""
        if self._trained:
            name, held = self._trained[self.count % len(self._trained)]
            if (parameter := held()) is not None and parameter.numel():
                self._glimpses[name] = self.count, digests.glimpse(parameter)
        self.count, self.forwards, self._elements_at_end = self.count + 1, self.replica.forwards, process.elements

    def sample_end(self, parameters: dict[str, Any]) -> None:
        """`parameters` are the replica's, if it still has them."""
        glimpses, self._glimpses = self._glimpses, {}
        if not glimpses:
            return
        replica = self.replica
        record = EndRecord(replica.group.id, replica.number, self.series, -1, self.frames, list(parameters))
        record.steps, record.glimpsed = self.count, [(name, count) for name, (count, _) in glimpses.items()]
        record.exchanged = process.elements - self._elements_at_end >= self._largest
        whole, parts = (
            digests.of_each(list(parameters.values())),
            digests.of_glimpses([each for _, each in glimpses.values()]),
        )
        replicas.write_later(lambda: dataclasses.replace(record, before=whole(), glimpses=parts()))


_steppings: dict[int, tuple[weakref.ref, int, list[Stepping]]] = {}
_unended: list[Stepping] = []
os.register_at_fork(after_in_child=_unended.clear)


def install() -> None:
    hooks.all_reducing.append(_mark_reduced)
    hooks.leaving.append(_sample_ends)
    hooks.exiting.append(_sample_ends)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _mark_reduced(tensors: list[Any], group: Group) -> None:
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
    inside += [each for wrapper in wrappers for each in objects.parameters_of(wrapper).values()]
    has_inside = bool([outside.pop(id(each)) for each in inside if id(each) in outside])
    reduced_over = {key: _reduced_over(each.grad) for key, each in outside.items()}
    if not has_inside and not any(reduced_over.values()):
        return
    by_group: dict[Group | None, dict[str, Any]] = {}
    for name, parameter in objects.parameters_in_reach(sys._getframe()) if outside else ():
        if outside.pop(id(parameter), None) is not None:
            by_group.setdefault(reduced_over[id(parameter)], {})[name] = parameter
    for group, parameters in by_group.items():
        if group is not None and len(group.members) > 1:
            Unwrapped(optimizer, group, parameters)
        elif has_inside:
            text = f"`{next(iter(parameters))}` is trained outside DDP, which does not average its gradient"
            journal.write(NoticeRecord(f"{text}: devcheck takes it for each rank's own, and does not compare it"))


def _look_beside_shards(optimizer: Any) -> None:
    """Under tensor parallelism alone, each rank computes the rest of the model from the same inputs."""
    module, held = sys.modules.get("torch.distributed.tensor"), _held_by(optimizer)
    meshes = {each._spec.mesh for each in held.values() if module and objects.is_a(each, module.DTensor)}
    if len(meshes) != 1 or (mesh := meshes.pop()).ndim != 1 or replicas.latest():
        return
    by_model: dict[str, dict[str, Any]] = {}
    for name, parameter in objects.parameters_of_modules_in_reach(sys._getframe()):
        if held.pop(id(parameter), None) is not None:
            by_model.setdefault(name.partition(".")[0], {})[name] = parameter
    sharded = [each for each in by_model.values() if not all(map(is_plain, each.values()))]
    whole = {name: parameter for each in sharded for name, parameter in each.items() if is_plain(parameter)}
    if whole and (group := groups.find(mesh.get_group())) and len(group.members) > 1:
        Unwrapped(optimizer, group, whole)


def _steppings_of(optimizer: Any) -> list[Stepping]:
    if torch.compiler.is_compiling() or graphs.is_capturing():
        return []
    known = _steppings.get(id(optimizer))
    is_new = known is None or known[0]() is not optimizer
    if known is None or is_new or known[1] != len(replicas.known):
        with digests.unseen():
            if is_new:
                _look_outside_ddp(optimizer)
                _look_beside_shards(optimizer)
            going = {each.replica: each for each in known[2]} if known and not is_new else {}
            stepped = {replica: found for replica in replicas.known if (found := _stepped(replica, optimizer))}
            steppings = [going.get(replica) or _start(replica, found) for replica, found in stepped.items()]
        known = _steppings[id(optimizer)] = (weakref.ref(optimizer), len(replicas.known), steppings)
    return known[2]


def _start(replica: Replica, parameters: dict[str, Any]) -> Stepping:
    if not replica.optimizers and (model := replica.model()) is not None:
        weakref.finalize(model, _sample_ends, replica).atexit = False  # its parameters are freed after this has run
    _unended.append(Stepping(replica, parameters))
    del _unended[:-MOST_UNENDED]
    return _unended[-1]


@contained
def _sample_ends(only: Replica | None = None) -> None:
    """Compare once more when a model is freed, the default group is destroyed or the process exits."""
    for stepping in [] if graphs.is_capturing() or torch.compiler.is_compiling() else list(_unended):
        if only in (None, replica := stepping.replica):
            with digests.unseen():
                stepping.sample_end(
                    replica.inner_parameters() if isinstance(replica, Wrapped) else replica.parameters()
                )


@contained
def _before_step(optimizer: Any, *_: Any) -> None:
    for stepping in _steppings_of(optimizer):
        if stepping.begin():
            with digests.unseen():
                stepping.before = digests.of_each(list(_stepped(stepping.replica, optimizer).values()))


def _rates(optimizer: Any) -> Callable[[], list[float]]:
    rates = [digests.of_number(group.get("lr")) for group in optimizer.param_groups]
    return lambda: [rate() for rate in rates if rate]


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    """Lightning runs forward and backward inside the step, so gradients are looked at here."""
    process.steps += 1
    for stepping in _steppings_of(optimizer):
        with digests.unseen():
            if stepping.before is not None:
                _finish_sample(stepping, stepping.before, optimizer)
            stepping.before = None
            stepping.end()


def _finish_sample(stepping: Stepping, before: Callable[[], list[int]], optimizer: Any) -> None:
    replica, stepping.frames = stepping.replica, stacks.user_stack()
    named = _stepped(replica, optimizer)
    parameters = list(named.values())
    record = StepRecord(
        replica.group.id,
        replica.number,
        stepping.series,
        stepping.count,
        stepping.frames,
        list(named),
        unreduced=[at for at, parameter in enumerate(parameters) if id(parameter) not in replica.reduced],
        wrapped=not replica.is_bypassed(stepping.forwards),
        synced=replica.synced,
        unsynced_at=replica.unsynced_at,
        hooked=replica.is_hooked,
        forwards=replica.forwards,
    )
    after, gradients = digests.of_each(parameters), digests.of_each([parameter.grad for parameter in parameters])
    rates = _rates(optimizer)
    replicas.write_later(
        lambda: dataclasses.replace(record, before=before(), after=after(), gradients=gradients(), rates=rates())
    )
