"""What the agent does before the user's first line. The rest waits for the user's own imports."""

from __future__ import annotations

import mmap
import os
from typing import Any

from . import lifecycle
from .journal import contained
from .patching import after_import, hide_agent_from_compiler

# Mapped, this file shows in /proc/PID/maps, where the supervisor looks for torch processes that run without the agent.
MARKER = os.path.realpath(__file__)
_marker: list[mmap.mmap] = []


@contained
def start() -> None:
    with open(MARKER, "rb") as file:
        _marker.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    lifecycle.install()
    after_import("torch.distributed.distributed_c10d", _watch_groups)
    after_import("torch", _watch_torch)


def _watch_groups(c10d: Any) -> None:
    from . import groups

    groups.install(c10d)


def _watch_torch(torch: Any) -> None:
    import ctypes

    from . import failures, gpus, vocabulary

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_marker))  # torch stays mapped after Python has freed its modules
    if os.environ.get("DEVCHECK_VIRTUAL_GPUS"):
        from ..virtual import startup

        startup.install()
    elif torch.version.cuda:
        gpus.install(torch)
    lifecycle.torch_imported()
    failures.install(torch)
    vocabulary.install()
    after_import("torch._dynamo", hide_agent_from_compiler)
