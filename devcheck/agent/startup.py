"""What the agent does before the user's first line. The rest waits for the user's own imports."""

from __future__ import annotations

import os
from typing import Any

from . import lifecycle
from .journal import contained
from .patching import after_import, hide_agent_from_compiler

# Mapped, this file shows in /proc/PID/maps, where the supervisor looks for torch processes that run without the agent.
MARKER = os.path.realpath(__file__)


@contained
def start() -> None:
    lifecycle.install()
    after_import("torch._utils", _map_marker)  # before torch's native libraries
    after_import("torch.distributed.distributed_c10d", _watch_groups)
    after_import("torch", _watch_torch)


def _map_marker(_: Any) -> None:
    """Python's `mmap` would keep a descriptor, and close it at exit even if it is the program's by then."""
    import ctypes
    import mmap

    with open(MARKER, "rb") as file:
        size, start = ctypes.c_size_t(1), ctypes.c_long(0)
        ctypes.CDLL(None).mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), start)


def _watch_groups(c10d: Any) -> None:
    from . import groups

    groups.install(c10d)


def _watch_torch(torch: Any) -> None:
    from . import failures, gpus, vocabulary, warning_places

    warning_places.install()
    if os.environ.get("DEVCHECK_VIRTUAL_GPUS"):
        from ..virtual import startup

        startup.install()
    elif torch.version.cuda:
        gpus.install(torch)
    lifecycle.torch_imported()
    failures.install(torch)
    vocabulary.install()
    after_import("torch._dynamo", hide_agent_from_compiler)
