"""The agent in pytest's own process. It has a private name, as in every watched process: see boot/sitecustomize.py."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def start() -> None:
    package = sys.modules["_devcheck"] = ModuleType("_devcheck")
    package.__path__ = [str(Path(__file__).parents[2])]
    importlib.import_module("_devcheck.startup").start()


def record_failure(error: BaseException) -> None:
    """pytest catches a test's error, so the agent would never see it."""
    if (exits := sys.modules.get("_devcheck.agent.probes.process.exits")) and isinstance(error, Exception):
        exits.record_crash(error)


def prepare_for_ranks() -> None:
    """Or each forked rank would import and install the same probes."""
    for prepare in getattr(sys.modules.get("_devcheck.agent.hooks"), "joining", ()):
        prepare()


def flush() -> None:
    if (journal := sys.modules["_devcheck.agent.writing.journal"].journal).deferred:
        journal.append()


def forget_virtual_contexts() -> None:
    """For a forked rank, which may then use virtual GPUs although pytest's process has."""
    if machine := sys.modules.get("_devcheck.virtual.machine"):
        machine.forget_fork()
