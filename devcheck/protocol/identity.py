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


def of_process(pid: int) -> str:
    """Empty if there is no such process."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            started = int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, IndexError):
        return ""
    return f"{system()}/{started}"


os.register_at_fork(after_in_child=system.cache_clear)  # a child may be in a new namespace
