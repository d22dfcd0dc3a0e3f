"""Optimizers that hold parameters which the model has given up."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ....protocol.training import StaleRecord
from ... import objects, stacks
from ...writing.journal import contained, journal
from ..collectives import graphs
from . import digests, replicas

CONVINCING = 3  # sampled steps in a row


class _Seen:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.steps, self.stale_steps = weakref.ref(optimizer), 0, 0


_seen: dict[int, _Seen] = {}


def install() -> None:
    register_optimizer_step_post_hook(_after_step)


def _held_by(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]] if optimizer else []


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling() or not replicas.known:
        return
    seen = _seen.get(id(optimizer))
    if seen is None or seen.optimizer() is not optimizer:
        seen = _seen[id(optimizer)] = _Seen(optimizer)
    seen.steps += 1
    if seen.stale_steps < CONVINCING and replicas.is_sampled(seen.steps - 1) and not graphs.is_capturing():
        with digests.unseen():
            record = _staleness(optimizer)
        seen.stale_steps = seen.stale_steps + 1 if record else 0
        if record and seen.stale_steps == CONVINCING:
            journal.write(record)


def _staleness(optimizer: Any) -> StaleRecord | None:
    held = _held_by(optimizer)
    idle = [each for each in held if each.requires_grad and each.grad is None]
    models = [replica for replica in replicas.known if replica.model() is not None] if idle else []
    names = {id(each): name for replica in models for name, each in _parameters(replica).items()}
    idle = [each for each in idle if id(each) not in names]
    # One that steps tensors outside the models keeps copies of its own, as for mixed precision.
    if not idle or any(each.grad is not None and id(each) not in names for each in held):
        return None
    elsewhere = {id(each) for _, each in objects.parameters_of_modules_in_reach(sys._getframe())}
    stale = [each for each in idle if id(each) not in elsewhere and objects.is_a(each, torch.nn.Parameter)]
    stepped = {id(each) for seen in list(_seen.values()) for each in _held_by(seen.optimizer())}
    for replica in models if stale else ():
        left_out = {name: each for name, each in _parameters(replica).items() if id(each) not in stepped}
        ranks = {each.dim() for each in stale}
        if untrained := [name for name, each in left_out.items() if each.grad is not None and each.dim() in ranks]:
            is_sharded = type(replica) is replicas.Replica
            return StaleRecord(len(stale), len(held), untrained[:3], is_sharded, stacks.user_stack())
    return None


def _parameters(replica: replicas.Replica) -> dict[str, Any]:
    return replica.parameters() or objects.parameters_of(replica.model())
