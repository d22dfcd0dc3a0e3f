"""Turns the bytes that an agent wrote into the records that it made."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from ..discovery import modules_in
from ..protocol import files
from ..protocol.encoding import KINDS, VERSION, Record
from ..protocol.processes import ProcessRecord
from ..protocol.state import State
from . import migration

modules_in(Record.__module__.rpartition(".")[0])  # which fills `KINDS`

_KIND_AT = len(b'{"record":"')
_decoders = {kind.encode(): msgspec.json.Decoder(each).decode for kind, each in KINDS.items()}
_decode_numbers = msgspec.json.Decoder(int).decode_lines
_decode_state = msgspec.json.Decoder(State).decode


def header_of(lines: bytes) -> ProcessRecord:
    """A segment's first line, in any version."""
    return msgspec.convert(migration.record(msgspec.json.decode(lines.partition(b"\n")[0])), ProcessRecord)


def records_in(lines: bytes, version: int) -> Iterator[Record | list[int]]:
    """Whole lines. Numbers that follow each other come as one list."""
    at = 0
    while (start := lines.find(b"{", at)) >= 0:
        if start > at:
            yield _decode_numbers(lines[at:start])
        at = lines.index(b"\n", start) + 1
        if version == VERSION:
            yield _decoders[lines[start + _KIND_AT : lines.index(b'"', start + _KIND_AT)]](lines[start:at])
        else:
            yield from converted([msgspec.json.decode(lines[start:at])], version)
    if at < len(lines):
        yield _decode_numbers(lines[at:])


def converted(plain: Any, version: int) -> list[Record]:
    """From a list of dictionaries."""
    current = plain if version == VERSION else map(migration.record, plain)
    return [msgspec.convert(each, KINDS[each["record"]]) for each in current]


def read_state(file: BinaryIO) -> State | None:
    """None while the agent is writing over it. Asking for the file's size would make NFS write it out."""
    content = files.if_whole(os.pread(file.fileno(), files.REQUEST_AT, 0))
    return _decode_state(content) if content else None
