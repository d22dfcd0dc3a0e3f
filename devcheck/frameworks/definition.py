"""What a framework's module can say. Each makes one `Framework`, under the name `FRAMEWORK`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple

from ..protocol.values import CallSite, Drives

Function = tuple[str, str]  # the end of a module's name, and a function in it


class Carried(NamedTuple):
    """What a framework's frame says about the calls that are made below it."""

    metric: Any = None  # that is being synced,
    states: Collection[str] = ()  # the names of its states,
    state: Any = None  # and a variable that may hold the name of the present one
    key: str = ""  # of a logged value that is being synced
    module: str = ""  # the name, within its model, of the module whose shards are exchanged
    monitored: str = ""  # the key whose value a scheduler is given


class FrameReader(NamedTuple):
    matches: Callable[[str, CodeType], bool]  # a frame's module and code
    read: Callable[[Mapping[str, Any]], Carried]  # that frame's variables


class Launching(NamedTuple):
    """The process starts ranks."""


class MetricMade(NamedTuple):
    metric: Any


class Logged(NamedTuple):
    """The user logs a key for the first time."""

    key: str


class Decision(NamedTuple):
    """A value steers the training of the model that `optimizer` steps, or else of the latest model."""

    drives: Drives
    value: Any
    key: str = ""
    optimizer: Any = None


class Observer(NamedTuple):
    """Turns each call of a function into one of the events above, or into None."""

    module: str
    function: str  # such as `EarlyStopping.on_train_end`
    event: Callable[..., object]  # takes the call's arguments


class Missing(NamedTuple):
    """A collective that some ranks never make."""

    call_site: CallSite
    called: str  # the user's call, such as "`compute()`"
    is_conditional: bool  # a test keeps the other ranks from it
    is_known: bool  # they have made it at other times


class Framework(NamedTuple):
    # Its code is never the user's, even in a checkout. The versions of those in `oldest` go into a report.
    packages: tuple[str, ...] = ()
    oldest: Mapping[str, str] = MappingProxyType({})  # for each package, the oldest release that scenarios run on
    harmless_threads: tuple[str, ...] = ()  # modules whose threads never issue a collective, or give one to another
    runners: tuple[Function, ...] = ()  # a process that calls one of these methods outlives the jobs that it starts
    observers: tuple[Observer, ...] = ()
    readers: tuple[FrameReader, ...] = ()

    # What a call is for, from the frames between it and the user's line.
    loops: tuple[str, ...] = ()  # methods that run a whole training or evaluation, such as `Trainer.fit`
    purposes: Mapping[Function, str] = MappingProxyType({})  # the outermost counts
    steps: tuple[Function, ...] = ()  # these run a training step,
    between_steps: tuple[Function, ...] = ()  # unless one of these is running
    hook_callers: tuple[Function, ...] = ()  # what these call is a hook, and worth naming
    phases: tuple[Function, ...] = ()  # these are worth naming themselves
    plumbing: tuple[str, ...] = ()  # parts of the names of modules that are not
    rank_guards: tuple[str, ...] = ()  # ends of the names of modules whose decorators call on one rank only
    wrappers: Mapping[str, str] = MappingProxyType({})  # a variable in a decorator's closure: the method that it is

    # How findings about it read. Each remedy is the empty string where the framework has none.
    activities: Mapping[str, str] = MappingProxyType({})  # a noun phrase for each of its own purposes
    remedy_for_missing: Callable[[Missing], str] = lambda missing: ""
    remedy_for_mismatch: Callable[[CallSite, str], str] = lambda call_site, aspect: ""
    crash_remedies: Mapping[str, str] = MappingProxyType({})  # by a phrase of the traceback
