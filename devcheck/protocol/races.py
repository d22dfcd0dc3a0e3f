"""Records of things that are used before they are ready: files, and the results of asynchronous work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .encoding import Record
from .values import Stack

Access = Literal["read", "write", "check", "make"]  # the last two are of a folder


@dataclass
class FileRecord(Record, kind="file"):
    path: str  # with its links resolved
    access: Access
    operations: int  # that the process had issued at the time
    frames: Stack
    checked_at: Stack = ()  # a folder is made because this line has found it missing


@dataclass
class UnwaitedRecord(Record, kind="unwaited", is_lasting=True):
    operation: str  # a collective's name; empty for a copy to the host
    is_changed: bool  # or else it is read
    frames: Stack  # of the use, where that was seen
    issued_at: Stack
