"""The agent's open files. A program may close any descriptor, and then gets its number for a file of its own."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os

HIGH_NUMBER = 512  # far above those that the program's next `open()` gets

# Each open file is marked with the signal that it would send for asynchronous I/O, which it never does. Asking for its
# inode instead would make NFS write it out each time.
_marks = itertools.cycle(range(35, 63))


class OwnFile:
    def __init__(self, path: str, flags: int = 0) -> None:
        self.path, self._flags, self._mark = path, os.O_RDWR | flags, next(_marks)
        self._open(os.O_CREAT)

    def _open(self, flags: int = 0) -> None:
        low = os.open(self.path, self._flags | flags, 0o600)
        try:
            fcntl.fcntl(low, fcntl.F_SETSIG, self._mark)
            self._number = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, min(HIGH_NUMBER, os.sysconf("SC_OPEN_MAX") // 2))
        finally:
            os.close(low)

    def is_held(self) -> bool:
        try:
            return fcntl.fcntl(self._number, fcntl.F_GETSIG) == self._mark
        except OSError as error:
            if error.errno is None:  # a signal handler's TimeoutError
                raise
            return False

    def fileno(self) -> int:
        """Ask before each use. Raises OSError if the file was closed and cannot be opened again."""
        if not self.is_held():
            self._open()
        return self._number

    def close(self) -> None:
        if self.is_held():
            with contextlib.suppress(OSError):
                os.close(self._number)
