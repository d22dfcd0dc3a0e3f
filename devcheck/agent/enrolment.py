"""Makes a process one that devcheck follows: it has a monitor, and says where a fatal signal struck."""

from __future__ import annotations

import faulthandler
import sys

from ..frameworks.registry import OLDEST
from ..protocol import files
from ..protocol.processes import VersionsRecord
from . import hooks, monitor
from .writing.descriptors import OwnFile
from .writing.journal import journal

_fault_file: list[OwnFile] = []


def is_child_of_multiprocessing() -> bool:
    starts = ("from multiprocessing", "import sys; from multiprocessing")
    return any(word.startswith(starts) for word in getattr(sys, "orig_argv", []))


def torch_imported() -> None:
    hooks.tick.append(_keep_fault_file)
    if not is_child_of_multiprocessing():  # it may be one of a DataLoader's many workers
        enrol()


def enrol() -> None:
    if monitor.is_running():
        return
    record_versions()
    monitor.start()
    if journal.is_open and (_fault_file or not faulthandler.is_enabled()):
        _fault_file[:] = [OwnFile(journal.stem + files.FAULT)]
        faulthandler.enable(_fault_file[0].fileno(), all_threads=False)


def _keep_fault_file() -> None:
    """faulthandler writes to a bare number, which must not become that of a file of the user's."""
    if _fault_file and not _fault_file[0].is_held():
        faulthandler.disable()
        _fault_file.clear()


def record_versions() -> None:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in OLDEST}
    journal.write(VersionsRecord({name: str(version) for name, version in loaded.items() if version}))
