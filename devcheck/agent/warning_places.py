"""Gives a warning the place that it has without devcheck.

A warning names the frame that is `stacklevel` above the one that raises it, and the agent's wrappers are frames too.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

from ..frameworks.ownership import OWN
from . import stacks
from .patching import wrap


def install() -> None:
    # The user's filters are about the right place, so they are applied when the warning is raised there.
    warnings.filterwarnings("always", module=r"_devcheck\.")
    wrap(warnings, "_showwarnmsg", _show)


def _show(original: Callable[[Any], None], warning: Any) -> None:
    frames = [
        frame for frame in stacks.walk(sys._getframe(2)) if "importlib._bootstrap" not in frame.f_code.co_filename
    ]
    place = (warning.filename, warning.lineno)
    level = next((at for at, frame in enumerate(frames) if (frame.f_code.co_filename, frame.f_lineno) == place), None)
    is_raised_again = bool(frames) and frames[0].f_code is _show.__code__
    if level is None or is_raised_again or all(stacks.owner(frame) != OWN for frame in frames[: level + 1]):
        return original(warning)
    if stacks.owner(frames[level]) == OWN:  # or the next one, from another line of the user's, would be dropped
        frames[level].f_globals.pop("__warningregistry__", None)
    foreign = [frame for frame in frames if stacks.owner(frame) != OWN]
    if not foreign:
        return original(warning)
    frame = foreign[min(level, len(foreign) - 1)]
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    file, module = frame.f_code.co_filename, stacks.module_of(frame)
    return warnings.warn_explicit(warning.message, warning.category, file, frame.f_lineno, module, registry)
