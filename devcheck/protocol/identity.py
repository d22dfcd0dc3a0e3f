"""Tells a process from any other with the same PID: an earlier one, or one on another node or in another namespace."""

from __future__ import annotations

import functools
import os


@functools.cache
def system() -> str:
    """The same for two processes only if a PID means the same to both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def of_process(pid: int, if_alive: bool = False) -> str:
    """Empty if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        state, threads, started = fields[0], int(fields[17]), int(fields[19])
    except (OSError, IndexError):
        return ""
    # A process whose first thread has exited shows as a zombie while the others run.
    return "" if if_alive and state == b"Z" and threads <= 1 else f"{system()}/{started}"


os.register_at_fork(after_in_child=system.cache_clear)  # a child may be in a new namespace
