"""The files that hold one process's records. Old ones are deleted, so a job of any length takes little disk."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from ...protocol import files
from .descriptors import OwnFile

MOST_BYTES = 4 << 20  # of all segments together
SEGMENT_BYTES = 1 << 20
# With less free space than this, segments are small, and devcheck deletes each as soon as it has read it.
AMPLE_BYTES, SMALL_SEGMENT_BYTES = 256 << 20, 16 << 10
FASTEST_BYTES_PER_S = 4 << 30


class Segments:
    def __init__(self, stem: str) -> None:
        self._stem, self._number = stem, 0
        self.file = OwnFile(files.segment_path(stem, 0), os.O_APPEND)
        self._size = self._preamble = 0
        self._closed: collections.deque[tuple[str, int]] = collections.deque()  # paths and sizes, oldest first
        self._free, self._measure_at = AMPLE_BYTES, 0.0

    def _free_bytes(self) -> int:
        """Measured again by the time that a fast writer could have filled the disk."""
        if time.monotonic() >= self._measure_at:
            with contextlib.suppress(OSError):
                disk = os.statvfs(self.file.fileno())
                self._free = disk.f_bavail * disk.f_frsize if disk.f_blocks else AMPLE_BYTES
            self._measure_at = time.monotonic() + min(self._free / FASTEST_BYTES_PER_S, 60)
        return self._free

    def is_full(self) -> bool:
        written = self._size - self._preamble
        return written >= SEGMENT_BYTES or (written >= SMALL_SEGMENT_BYTES and self._free_bytes() < AMPLE_BYTES)

    def write(self, lines: bytes) -> None:
        if os.write(self.file.fileno(), lines) < len(lines):
            raise OSError("the disk is full")
        self._size += len(lines)

    def start_next(self, preamble: bytes, last_line: bytes) -> None:
        """The next segment exists before `last_line` sends a reader to it."""
        full = self.file
        self._closed.append((full.path, self._size))
        self.file = OwnFile(files.segment_path(self._stem, self._number + 1), os.O_APPEND)
        self._number, self._size, self._preamble = self._number + 1, 0, len(preamble)
        try:
            self.write(preamble)
            os.write(full.fileno(), last_line)
        finally:
            full.close()
        room = min(MOST_BYTES - SEGMENT_BYTES, self._free_bytes() // 4)
        while len(self._closed) > 1 and sum(size for _, size in self._closed) > room:
            _remove(self._closed.popleft()[0])

    def discard(self, kept_bytes: int) -> None:
        """Give the space back. What is left is renamed, which tells a reader of the gap even on a full disk."""
        while self._closed:
            _remove(self._closed.pop()[0])
        with contextlib.suppress(OSError):
            os.rename(self.file.path, self._stem + files.LOST)
            os.truncate(self._stem + files.LOST, kept_bytes)
        self.file.close()


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # devcheck may have read and deleted it
        os.unlink(path)
