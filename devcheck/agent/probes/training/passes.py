"""Where a rank leaves each pass of training over a DataLoader: its iterator is dropped at that line."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from typing import Any

from ....protocol.training import PassEndRecord
from ... import stacks
from ...threads import process
from ...writing.journal import contained, journal
from . import batches


class _Pass:
    def __init__(self, iterator: Any) -> None:
        self.batches, self._began = 0, (os.getpid(), process.forwards)
        self._held = weakref.ref(iterator, functools.partial(_dropped, id(iterator)))

    @property
    def has_trained(self) -> bool:
        return self._began[0] == os.getpid() and self._began[1] < process.forwards


_under_way: dict[int, _Pass] = {}  # by the id of the iterator
_numbers = itertools.count(1)


def install() -> None:
    batches.on_batch.append(_count)


def _count(iterator: Any, _: Any, number: int) -> None:
    if number == 1:
        _under_way[id(iterator)] = _Pass(iterator)
    if known := _under_way.get(id(iterator)):
        known.batches = number


@contained
def _dropped(key: int, _: object) -> None:
    ended = _under_way.pop(key, None)
    if ended and ended.has_trained:
        journal.write(PassEndRecord(next(_numbers), ended.batches, stacks.user_stack()))
