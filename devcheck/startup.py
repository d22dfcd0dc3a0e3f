"""Starts the agent inside a watched Python. Most of it waits for the user's own imports."""

from __future__ import annotations

import functools
import os
from typing import Any

from .agent import hooks
from .agent.devices import REAL, Devices
from .agent.patching import after_import
from .agent.writing.journal import contained
from .discovery import modules_in
from .protocol.environment import SIDE, VIRTUAL_GPUS

# Mapped, this file shows in /proc/PID/maps, where devcheck looks for torch processes that run without the agent.
MARKER = os.path.realpath(__file__)


@contained
def start() -> None:
    _install_probes("start", REAL)
    after_import("torch._utils", _map_marker)  # before torch's native libraries
    after_import("torch.distributed.distributed_c10d", _watch_groups)
    after_import("torch", _watch_torch)


def _install_probes(stage: str, devices: Devices) -> None:
    """The stages are Python's `start`, the import of `torch`, and the first call that joins a `world`."""
    for family in modules_in(f"{__package__}.agent.probes"):
        for probe in modules_in(family.__name__) if stage == family.STAGE else ():
            if install := getattr(probe, "install", None):
                install(*[devices][: install.__code__.co_argcount])


def _map_marker(_: Any) -> None:
    """Python's `mmap` would keep a descriptor, and close it at exit even if it is the program's by then."""
    import ctypes
    import mmap

    with open(MARKER, "rb") as file:
        size, start = ctypes.c_size_t(1), ctypes.c_long(0)
        ctypes.CDLL(None).mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), start)


def _watch_groups(c10d: Any) -> None:
    from .agent import groups

    groups.install(c10d)


def _watch_torch(torch: Any) -> None:
    from .agent import compiler, enrolment, failures, warning_places
    from .agent.call_sites import describing

    warning_places.install()
    devices = REAL
    if os.environ.get(VIRTUAL_GPUS):
        from .virtual import installing

        devices = installing.install()
    if os.environ.get(SIDE):
        from .experiment import installing as experiment

        experiment.install()
    enrolment.torch_imported()
    failures.install(torch)
    describing.install()
    _install_probes("torch", devices)
    hooks.joining.extend([functools.cache(lambda: _install_probes("world", devices)), compiler.hide_agent])
    after_import("torch._dynamo", lambda _: compiler.hide_agent())
