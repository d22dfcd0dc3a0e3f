"""Records of the GPUs that a process uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .encoding import Record
from .values import Stack

GpuEvent = Literal["context", "working", "collective"]


@dataclass
class GpuRecord(Record, kind="gpu", is_lasting=True):
    """The first time that a process has a context on a GPU, works on it, or uses it in a collective."""

    event: GpuEvent
    uuid: str
    index: int | None = None  # as in `cuda:N`
    name: str = ""
    number: int | None = None  # on the node
    how: str = ""  # the call that made the context
    frames: Stack = ()
