"""Installing devcheck upgrades no framework, so the one that a scenario needs may be too old, or not there."""

import re
from importlib import metadata

from ...frameworks.registry import OLDEST, is_too_old
from .scenario import Scenario

_IMPORTED = re.compile(r"^(?:import|from) (\w+)", re.MULTILINE)


def too_old(scenario: Scenario) -> str:
    """Why it cannot run, if it cannot. The user's own scenario may be about an old release of anything but torch."""
    scripts = filter(None, map(scenario.script, ("buggy", "fixed"))) if scenario.is_built_in else ()
    imported = {package for script in scripts for package in _IMPORTED.findall(script.read_text("utf-8"))}
    for package in sorted(({"torch"} | imported) & OLDEST.keys()):
        name, release = package.replace("_", "-"), _release(package)
        if not release or is_too_old(package, release):
            has = f"{name} {release}" if release else "none"
            advice = f"install `{name}>={OLDEST[package]}`, in another environment if you are diagnosing this one"
            return f"it needs {name} {OLDEST[package]} or newer, and this environment has {has}: {advice}"
    return ""


def _release(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), "")
