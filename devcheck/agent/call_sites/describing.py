"""Says where a call comes from and what it is for, in the words of the framework that makes it."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import zlib
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from ...frameworks.definition import Carried, FrameReader, Function, Logged, MetricMade
from ...frameworks.ownership import OWN
from ...frameworks.registry import FRAMEWORKS, LOOPS, PURPOSES, is_plumbing, matching
from ...protocol.values import Branch, CallSite, Failure, Stack
from .. import hooks, stacks
from ..stacks import module_of
from . import branches, metrics

_CALLING_FORWARD = (("torch.nn.modules.module", "_call_impl"), ("torch.autograd.function", "apply"))
_WRAPPERS = ("wrapper", "wrapped", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "decorator", "_fn")

_READERS = [reader for each in FRAMEWORKS for reader in each.readers]
_STEPS = [function for each in FRAMEWORKS for function in each.steps]
_BETWEEN_STEPS = [function for each in FRAMEWORKS for function in each.between_steps]
_HOOK_CALLERS = [function for each in FRAMEWORKS for function in each.hook_callers]
_PHASES = [function for each in FRAMEWORKS for function in each.phases]
_WRAPPED_METHODS = {variable: method for each in FRAMEWORKS for variable, method in each.wrappers.items()}

_log_sites: dict[str, tuple[Stack, tuple[Branch, ...]]] = {}


def install() -> None:
    hooks.listen(Logged, _remember_log_site)
    hooks.listen(MetricMade, lambda made: metrics.remember(made.metric))


def _remember_log_site(logged: Logged) -> None:
    """A logged value is synced long after the call that the user should be shown."""
    users = _users(stacks.walk(sys._getframe(1)))
    _log_sites[logged.key] = tuple(map(stacks.describe, users)), branches.taken(users)


def logged_at(key: str) -> Stack:
    return _log_sites.get(key, ((), ()))[0]


class Subject(NamedTuple):
    """What a collective carries."""

    metric: str = ""  # the class
    identity: metrics.Identity = metrics.Identity()
    state: str = ""
    key: str = ""
    module: str = ""


NOTHING = Subject()


class Path:
    """One call stack, with all that is the same whenever a call comes this way."""

    def __init__(self, frames: list[FrameType], backward: list[FrameType]) -> None:
        """`backward` is the stack of the thread that called it, if `frames` are on a thread of autograd's."""
        self._readers = _readers_of(frames)
        self.has_subject = bool(self._readers)
        foreign = [frame for frame in frames if stacks.owner(frame) != OWN]
        self.in_reducer = _is_reducer(foreign, on_engine_thread=bool(backward))
        foreign += [frame for frame in backward if stacks.owner(frame) != OWN]
        users = _users(foreign)
        below = foreign[: foreign.index(users[0])] if users else []
        self.call_site = CallSite(
            frames=tuple(map(stacks.describe, users)),
            entry=(entry := _entry(below)),
            within=_within(below),
            purpose="ddp-backward" if self.in_reducer else _purpose(below),
            route=zlib.crc32(repr([(module_of(frame), frame.f_lineno) for frame in below]).encode()),
            runs_loop=entry.endswith(LOOPS),
            in_forward=any(_matching(_CALLING_FORWARD, frame) for frame in foreign),
            branches=branches.taken(users),
        )

    def subject(self, innermost: FrameType) -> Subject:
        if not self._readers:
            return NOTHING
        frames = list(stacks.walk(innermost))
        carried = _read(self._readers, frames)
        key = next((each.key for each in reversed(carried) if each.key), "")
        syncing = next((each for each in reversed(carried) if each.metric is not None), None)
        if syncing is None:
            return Subject(key=key, module=next((each.module for each in carried if each.module), ""))
        state = next((each.state for each in carried if type(each.state) is str and each.state in syncing.states), "")
        identity = metrics.Identity(key) if key else metrics.identify(syncing.metric, frames)
        return Subject(type(syncing.metric).__name__, identity, state, key)

    def describe(self, subject: Subject, unwinding: Failure | None) -> CallSite:
        logged_at, logged_branches = _log_sites.get(subject.key, ((), ()))
        return dataclasses.replace(
            self.call_site,
            unwinding=unwinding,
            metric=subject.metric,
            name=subject.identity.name,
            state=subject.state,
            labels=subject.identity.labels,
            other_labels=subject.identity.other_labels,
            key=subject.key,
            module=subject.module,
            logged_at=logged_at,
            logged_branches=logged_branches,
        )


def carried_here() -> list[Carried]:
    """What the frameworks' frames on this thread's stack say, innermost first."""
    frames = list(stacks.walk(sys._getframe(1)))
    return _read(_readers_of(frames), frames)


def _readers_of(frames: list[FrameType]) -> list[tuple[int, FrameReader]]:
    modules = enumerate(zip(map(module_of, frames), frames))
    return [(at, each) for at, (module, frame) in modules for each in _READERS if each.matches(module, frame.f_code)]


def _read(readers: list[tuple[int, FrameReader]], frames: list[FrameType]) -> list[Carried]:
    return [reader.read(stacks.variables(frames[depth])) for depth, reader in readers if depth < len(frames)]


def _users(frames: Iterable[FrameType]) -> list[FrameType]:
    return [frame for frame, _ in stacks.users_among((frame, None) for frame in frames)]


def _matching(functions: Iterable[Function], frame: FrameType) -> Function | None:
    return matching(functions, module_of(frame), frame.f_code.co_name)


def _is_reducer(frames: list[FrameType], on_engine_thread: bool) -> bool:
    """DDP's reducer calls straight from the autograd engine, or through a hook whose parameter must be `bucket`."""
    engines = (depth for depth, frame in enumerate(frames) if frame.f_code.co_name == "_engine_run_backward")
    depth = next(engines, len(frames) if on_engine_thread else None)
    return depth is not None and (depth == 0 or "bucket" in frames[depth - 1].f_code.co_varnames[:2])


def _is_named(frame: FrameType) -> bool:
    """Whether its name would mean something to the user, unlike that of a decorator's wrapper."""
    code, name = frame.f_code, frame.f_code.co_name
    passes_on = code.co_flags & inspect.CO_VARARGS and set(code.co_freevars) - {"__class__"}
    return not passes_on and name not in _WRAPPERS and name not in ("handle_torch_function", "<listcomp>", "<dictcomp>")


def _entry(below: list[FrameType]) -> str:
    for frame in reversed(below):
        if variable := next((each for each in frame.f_code.co_freevars if each in _WRAPPED_METHODS), None):
            return _WRAPPED_METHODS[variable]
        if _is_named(frame):
            return stacks.function_name(frame)
    return ""


def _purpose(below: list[FrameType]) -> str:
    for frame in reversed(below):
        if function := _matching(PURPOSES, frame):
            return PURPOSES[function]
    if below and below[0].f_code.co_name == "_pre_forward":
        return "ddp-forward"
    in_step, is_between = (any(_matching(each, frame) for frame in below) for each in (_STEPS, _BETWEEN_STEPS))
    return "step" if in_step and not is_between else ""


def _within(below: list[FrameType]) -> str:
    """The hook that is running, or else the innermost step of a framework that has a telling name."""
    for inner, frame in zip(below, below[1:]):
        if _matching(_HOOK_CALLERS, frame):
            return stacks.function_name(inner)
        if _matching(_PHASES, frame):
            return stacks.function_name(frame)
    telling = (frame for frame in below if not is_plumbing(module_of(frame)) and _is_named(frame))
    return next(map(stacks.function_name, telling), "")
