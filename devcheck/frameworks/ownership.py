"""Whose code a file is. This is decided here alone, for live frames and for those that are only read from text."""

from __future__ import annotations

import os
import re

from .registry import PACKAGES

USER, PACKAGE, LIBRARY, OWN = range(4)  # the user's; any installed package's; Python's or a framework's; the agent's

_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")
_ANY_STANDARD_LIBRARY = re.compile(r"/lib(?:64)?/python3\.\d+t?/")
_THIS_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OWN = re.compile(r"/devcheck/(?:agent|virtual|experiment|boot|frameworks|protocol)/")
_FORK_SERVER = os.path.join("devcheck", "workflows", "scenarios", "fork_server.py")


def owner_of(file: str, module: str = "", main_package: str = "") -> int:
    """`main_package` is the one that `python -m` runs, which is the user's wherever it is installed."""
    installed = _INSTALLED.search(file)
    package = module.partition(".")[0] or (installed[1] if installed else "")
    if package == "_devcheck" or (not module and _OWN.search(file)):
        return OWN
    if module in ("__main__", "__mp_main__") and not file.endswith(_FORK_SERVER):
        return USER
    if package in PACKAGES or file.startswith("<") or file.endswith(_FORK_SERVER):
        return LIBRARY
    if installed:
        return USER if package == main_package else PACKAGE
    return LIBRARY if file.startswith(_THIS_STANDARD_LIBRARY) or _ANY_STANDARD_LIBRARY.search(file) else USER
