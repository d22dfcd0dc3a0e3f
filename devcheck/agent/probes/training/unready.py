"""DDP's errors give parameters by their positions. This finds their names, before a framework rewrites the error."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from ....protocol.training import UnreadyRecord
from ... import hooks, objects
from ...patching import wrap
from ...writing.journal import contained, journal
from ..origins import lines
from . import digests, replicas

MOST_NAMES = 4
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_TWICE = re.compile(r"Parameter at index (\d+)(?: with name \S+)? has been marked as ready twice")


def install() -> None:
    wrap(torch.nn.parallel.DistributedDataParallel, "_pre_forward", _pre_forward)
    hooks.explain_error.append(_notice_twice)


def _pre_forward(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(model, *args, **kwargs)
    except RuntimeError as error:
        _record(model, error, _UNUSED)
        raise


def _notice_twice(error: BaseException, message: str) -> None:
    wrappers = [
        each.model() for each in replicas.known if isinstance(each, replicas.Wrapped) and each.model() is not None
    ]
    if len(wrappers) == 1:  # the error does not say whose parameter it is
        _record(wrappers[0], error, _TWICE)


@contained
def _record(wrapper: Any, error: BaseException, pattern: re.Pattern[str]) -> None:
    if type(error) is not RuntimeError or not (found := pattern.search(str(error))):
        return
    with digests.unseen():
        named = objects.parameters_of(wrapper.module).items()
        reduced = [name for name, each in named if each.requires_grad and name not in wrapper.parameters_to_ignore]
    positions = sorted(map(int, found[1].split()))
    if positions[-1] >= len(reduced):  # some have been frozen since
        return
    names, layer = [reduced[at] for at in positions], wrapper.module
    for step in names[0].split(".")[:-1]:
        layer = objects.fields(layer)["_modules"][step]
    journal.write(UnreadyRecord(names[:MOST_NAMES], len(names), pattern is _TWICE, lines.of(layer)))
