"""Tells one metric from another across ranks.

Each has labels: the line that made it, and the attributes and keys that hold it. Ranks may hold one metric under
different names, so a difference in labels proves nothing until one rank's label is another metric's on the other rank.
"""

from __future__ import annotations

import collections
import sys
import weakref
import zlib
from types import FrameType
from typing import Any, NamedTuple

from ...frameworks.ownership import USER
from .. import objects, stacks


class Identity(NamedTuple):
    name: str = ""  # to show
    labels: tuple[int, ...] = ()  # digests of the labels that it alone has
    other_labels: tuple[int, ...] = ()  # and of those that the other metrics of its class have


class _Known:
    def __init__(self, metric: Any, origin: str) -> None:
        self.kind, self.origin = type(metric), origin
        self.identity: Identity | None = None


_known: dict[int, _Known] = {}  # the living metrics, by id


def remember(metric: Any) -> None:
    if id(metric) not in _known:
        weakref.finalize(metric, _known.pop, id(metric), None)
        users = [frame for frame in stacks.walk(sys._getframe(1)) if stacks.owner(frame) == USER]
        _known[id(metric)] = _Known(metric, repr([(frame.f_code.co_name, frame.f_lasti) for frame in users]))


def identify(metric: Any, frames: list[FrameType]) -> Identity:
    """It stays what it was at the first sync."""
    remember(metric)
    known = _known[id(metric)]
    known.identity = known.identity or _identify(id(metric), objects.variables_of_user(frames))
    return known.identity


def _identify(target: int, variables: list[tuple[str, Any]]) -> Identity:
    alike = {key: [each.origin] for key, each in list(_known.items()) if each.kind is _known[target].kind}
    for key, path in objects.paths_to(alike, variables):
        alike[key].append(path)
    held = alike[target][1:]
    holders = collections.Counter(label for labels in alike.values() for label in set(labels))
    alike = {key: [label for label in labels if holders[label] == 1] for key, labels in alike.items()}
    # A variable may be a parameter or a loop's, so it is the last resort.
    unlabelled = {key for key, labels in alike.items() if not labels}
    for name, value in variables:
        if id(value) in unlabelled:
            alike[id(value)].append(name)
    name = next(iter([*held, *(name for name, value in variables if id(value) == target)]), "")
    own = _digests(alike.pop(target))
    others = _digests([label for labels in alike.values() for label in labels][: objects.MOST_ITEMS])
    # The same module is `model` on the outside and `self` within.
    return Identity(name.partition(".")[2] or name, own, others)


def _digests(labels: list[str]) -> tuple[int, ...]:
    return tuple(sorted({zlib.crc32(label.encode(errors="replace")) for label in labels}))
