"""What devcheck cannot find out from outside about the code on the stacks: packages' releases, and notebooks' cells."""

from __future__ import annotations

import linecache
import os
import sys

from ....protocol.processes import SourceRecord, VersionsRecord
from ... import hooks, monitor, stacks
from ...writing.journal import journal

MOST_CHARACTERS, MOST_CELLS = 20_000, 200

_cells: set[str] = set()
os.register_at_fork(after_in_child=_cells.clear)


def install() -> None:
    hooks.tick.append(_record)
    hooks.monitor_stopped.append(_record)


def _record() -> None:
    while stacks.new_packages and monitor.is_running():
        module = sys.modules.get(package := stacks.new_packages.pop())
        if module is not None and type(version := vars(module).get("__version__")) is str:
            journal.write(VersionsRecord({package: version}))
    while stacks.new_files and monitor.is_running():
        entry: tuple = linecache.cache.get(file := stacks.new_files.pop(), ())
        has_no_file = len(entry) == 4 and entry[1] is None  # it has no time of change
        if has_no_file and len(_cells) < MOST_CELLS and not os.path.exists(file):
            _cells.add(file)
            journal.write(SourceRecord(file, _name_of(file), "".join(entry[2])[:MOST_CHARACTERS]))


def _name_of(file: str) -> str:
    shell = getattr(
        getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None), "_instance", None
    )
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(file)
    return "" if number is None else f"cell [{number}]"
