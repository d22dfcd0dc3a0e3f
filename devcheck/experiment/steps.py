"""At each optimizer step the job records its gradients, rates and weights. The baseline measures its own against them.

It then goes on with the job's, so that rounding never adds up and each step shows only its own difference.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..agent import stacks
from ..agent.patching import before
from ..agent.probes.process import last_step
from ..agent.writing.journal import contained, journal
from ..protocol.comparison import ComparedRecord, Measure
from ..protocol.values import Stack
from . import draws, exchange, inputs, weights
from .exchange import progress


class _Step:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.number = optimizer, _optimizers.setdefault(id(optimizer), len(_optimizers))
        self.parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self.record: ComparedRecord | None = None
        self.has_gradients = False
        self.own_rates: list[Any] = []
        self.before: list[Any] = []


_optimizers: dict[int, int] = {}
_under_way: list[_Step] = []  # an optimizer may step another
_backward_at: list[Stack] = [()]


def _notice_backward(*_: Any, **__: Any) -> None:
    if not progress.is_over and torch._C._current_graph_task_id() == -1:
        progress.backwards += 1
        _backward_at[0] = stacks.user_stack()


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Beneath torch functions a virtual GPU's tensor is on the CPU, and need not be copied to get there."""
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


def _before_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if progress.is_over or (_under_way and _under_way[0].optimizer is not optimizer):
        return None
    _under_way[:] = [step := _Step(optimizer)]
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if closure is None:
        return _with_gradients(step)

    def closing() -> Any:
        """Lightning runs forward and backward in here."""
        loss = closure()
        _with_gradients(step)
        return loss

    return (args[:1], {**kwargs, "closure": closing})


@contained
def _with_gradients(step: _Step) -> None:
    if step.has_gradients:
        return
    step.has_gradients = True
    if last_step.is_past(step.optimizer) or (exchange.IS_BASELINE and not exchange.has(("ended", progress.step))):
        _end()
        return
    gradients = [each.grad for each in step.parameters]  # on virtual GPUs, this gives them their device
    with _plainly():
        (_measure_gradients if exchange.IS_BASELINE else _record_gradients)(step, gradients)


def _end() -> None:
    progress.is_over = True
    last_step.reach()


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _fingerprints() -> dict[tuple, float]:
    """Of the first step's weights, which the runs must begin from alike."""
    plain = ((key, each) for key, each in weights.each_of("_parameters") if weights.is_whole(each))
    return {key: each.detach().double().abs().sum().item() for key, each in plain} if not progress.step else {}


def _record_gradients(step: _Step, gradients: list[Any]) -> None:
    exchange.put(("rank",), exchange.rank())
    for at, (parameter, gradient) in enumerate(zip(step.parameters, gradients)):
        weights.give(("gradient", progress.step, at), gradient, parameter)
    facts = _rates(step.optimizer), len(step.parameters), bool(inputs.is_narrow), _fingerprints()
    exchange.put(("step", progress.step), (*facts, inputs.of_step(), draws.unreplayed.of_step()))


def _wide(tensor: Any) -> Any:
    return tensor if tensor.element_size() >= 4 else tensor.float()


def _measure(name: str, theirs: Any, own: Any) -> Measure:
    theirs, own = _wide(theirs).flatten(), _wide(own).flatten()
    return Measure(name, *(repr(each.item()) for each in (theirs.norm(), own.norm(), (theirs - own).norm())))


def _measure_gradients(step: _Step, gradients: list[Any]) -> None:
    rates, counts, is_narrow, fingerprints, given, drawn = zip(*exchange.get(("step", progress.step)))
    if counts[0] != len(step.parameters) or len(rates[0]) != len(step.optimizer.param_groups):
        exchange.say("parameters")
        _end()
        return
    if any(abs(fingerprints[0].get(key, own) - own) > 1e-6 * own for key, own in _fingerprints().items()):
        exchange.say("weights")
    if set(map(tuple, drawn)) != {tuple(draws.unreplayed.of_step())}:
        exchange.say("draw", "Python's or NumPy's generator in the training loop")
    name_of, measures = weights.names(), []
    for at, (parameter, gradient) in enumerate(zip(step.parameters, gradients)):
        theirs = weights.take(key := ("gradient", progress.step, at), parameter)
        if theirs is None and exchange.has(key):
            exchange.say("parameters")
            _end()
            return
        if theirs is not None or gradient is not None:
            zeros = torch.zeros((), device=parameter.device).expand(parameter.shape)
            own = zeros if gradient is None else weights.whole(gradient)
            measures.append(_measure(name_of(parameter) or f"parameter {at}", zeros if theirs is None else theirs, own))
        if theirs is not None and gradient is not None:
            weights.overwrite(gradient, theirs)
    step.record = ComparedRecord(progress.step, step.number, stacks.user_stack(), _backward_at[0], measures)
    step.record.rates, step.record.own_rates = rates[0], _rates(step.optimizer)
    step.record.is_narrow = any(is_narrow) or bool(inputs.is_narrow)
    step.record.has_same_inputs = inputs.are_the_same(list(given), inputs.of_step())
    step.before = [weights.whole(each).clone() for each in step.parameters]
    for group, rate in zip(step.optimizer.param_groups, rates[0]):
        step.own_rates.append(group.get("lr"))
        group["lr"] = rate if type(group.get("lr")) is float else group.get("lr")


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    if not _under_way or _under_way[0].optimizer is not optimizer:
        return
    step = _under_way.pop()
    if progress.is_over or not step.has_gradients:
        return
    with _plainly():
        (_measure_updates if exchange.IS_BASELINE else _record_updates)(step)
    progress.step += 1
    if not exchange.IS_BASELINE and exchange.is_full():
        exchange.say("full")
        _end()


def _record_updates(step: _Step) -> None:
    for at, parameter in enumerate(step.parameters):
        if parameter.requires_grad:
            weights.give(("weight", progress.step, at), parameter, parameter)
    for key, buffer in weights.each_of("_buffers"):
        if buffer.is_floating_point() and weights.is_whole(buffer):
            weights.give(("buffer", progress.step, *key), buffer, buffer)
    exchange.put(("ended", progress.step), None)


def _measure_updates(step: _Step) -> None:
    assert step.record is not None
    for group, rate in zip(step.optimizer.param_groups, step.own_rates):
        group["lr"] = rate
    name_of, updates, buffers = weights.names(), [], []
    for at, (parameter, earlier) in enumerate(zip(step.parameters, step.before)):
        if (theirs := weights.take(("weight", progress.step, at), parameter)) is not None:
            own, earlier = _wide(weights.whole(parameter)), _wide(earlier)
            # A change that is as small as the weight's own rounding says nothing.
            noise = repr((torch.finfo(parameter.dtype).eps * earlier.norm()).item())
            name = name_of(parameter) or f"parameter {at}"
            own_change = own - earlier
            weights.overwrite(parameter, theirs)
            updates.append(_measure(name, _wide(theirs).sub_(earlier), own_change)._replace(noise=noise))
    for key, buffer in weights.each_of("_buffers"):
        if (theirs := weights.take(("buffer", progress.step, *key), buffer)) is not None:
            # A queue of samples may hold them in another order.
            ordered = (each.flatten().nan_to_num().sort().values for each in (theirs, weights.whole(buffer)))
            buffers += [] if theirs.equal(buffer) else [_measure(name_of(buffer) or key[-1], *ordered)]
            weights.overwrite(buffer, theirs)
    step.record.updates, step.record.buffers = updates, buffers
    journal.write(step.record)


def install() -> None:
    before(torch.autograd, "_engine_run_backward", _notice_backward)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
