"""The files of one process in the records folder. Their names begin with one stem: its PID and a time."""

from __future__ import annotations

import zlib

STATE, FAULT, LOST = ".now", ".fault", ".lost"  # faulthandler writes the second; the third says that records were lost
# devcheck asks a rank to flush its files by writing a byte here in the state's file. A state is never that long.
REQUEST_AT = 1 << 20
RELEASE_AT = REQUEST_AT - 1  # this byte counts how often it has ended the ranks that a runner waits for


def segment_path(stem: str, number: int) -> str:
    return f"{stem}.{number}.jsonl" if number else f"{stem}.jsonl"


def with_checksum(content: bytes) -> bytes:
    """A state is overwritten in place, so a reader may meet half of one."""
    return b"%08x%s\n" % (zlib.crc32(content), content)


def if_whole(read: bytes) -> bytes:
    """What `with_checksum` was given, or nothing."""
    content = read.partition(b"\n")[0][8:]
    return content if read.startswith(with_checksum(content)) else b""
