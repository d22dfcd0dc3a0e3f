"""Turns the calls that each framework's module names into events for the other probes."""

from __future__ import annotations

import functools
from typing import Any

from ....frameworks.definition import Launching, Observer
from ....frameworks.registry import FRAMEWORKS
from ....protocol.processes import LauncherRecord
from ... import hooks
from ...patching import after_import, before
from ...writing.journal import journal


def install() -> None:
    for observer in (observer for framework in FRAMEWORKS for observer in framework.observers):
        after_import(observer.module, functools.partial(_observe, observer))
    hooks.listen(Launching, lambda _: journal.write(LauncherRecord()))


def _observe(observer: Observer, module: Any) -> None:
    owner, _, name = observer.function.rpartition(".")

    def announce(*args: Any, **kwargs: Any) -> None:
        hooks.announce(observer.event(*args, **kwargs))

    if not owner or hasattr(module, owner):  # another release may have it
        before(getattr(module, owner) if owner else module, name, announce)
