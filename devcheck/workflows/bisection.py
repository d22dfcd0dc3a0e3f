"""`devcheck bisect`: the two neighbouring releases between which a command's outcome changes."""

import math
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from ..checks.outcome import Outcome
from ..errors import DevcheckError
from ..report.run import Run
from ..report.terminal import Terminal
from ..supervisor import folder
from ..supervisor.policy import Limits
from . import output, watch
from .overlays import NotInstallable, Overlays, in_front


class Result(NamedTuple):
    """Releases count as alike when this is."""

    code: str = ""  # of the first failing finding
    status: int = 0  # of a command that fails without one

    def __str__(self) -> str:
        return self.code or (f"exit status {self.status}" if self.status else "a pass")


PASSES = Result()


class Change(NamedTuple):
    before: Version
    after: Version
    skipped: list[Version]  # between the two


def bisect(
    package: str, span: str, command: list[str], limits: Limits, strict: bool, out: Path | None, json_file: Path | None
) -> None:
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", package, re.ASCII):
        raise DevcheckError(f"{package} is not the name of a package")
    try:
        oldest, newest = sorted(Version(each) for each in span.split(".."))
    except ValueError:
        raise DevcheckError(f"{span} is not a range of releases, such as 1.0.0..1.9.0") from None
    watch.require(command)
    output.require_writable(json_file)
    terminal = Terminal()
    overlays = Overlays(python_of(command), terminal.say)
    run = Bisection(package, command, overlays, limits, strict, out, terminal.say).between(oldest, newest)
    for finding in run.outcome.findings[:1] if run.outcome else []:
        terminal.found(finding)
    output.publish(json_file, run)
    print(run.change)


def python_of(words: list[str]) -> str:
    """The interpreter that the command most likely runs: itself, the one beside it, or the one on PATH."""
    program = shutil.which(words[0]) or ""
    beside = os.path.join(os.path.dirname(program), "python")
    is_tool = os.path.basename(program) in ("torchrun", "accelerate", "fabric", "pytest") and os.path.exists(beside)
    if os.path.basename(program).startswith("python"):
        return program
    return beside if is_tool else shutil.which("python") or sys.executable


def _result(outcome: Outcome, strict: bool) -> Result:
    failing = outcome.failing(strict)
    return Result(failing[0].code) if failing else Result(status=outcome.status or 0)


class Bisection:
    def __init__(
        self,
        package: str,
        words: list[str],
        overlays: Overlays,
        limits: Limits,
        strict: bool,
        out: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._package, self._command, self._overlays, self._say = package, words, overlays, say
        self._limits, self._strict, self._out = limits, strict, out
        self._runs: dict[Version, tuple[Result, Run, Path]] = {}

    def between(self, oldest: Version, newest: Version) -> Run:
        """The run of the failing one of the two releases, with the change that was found."""
        self._say(f"looking up the releases of {self._package}")
        releases = self._overlays.releases(self._package, oldest, newest)
        if len(releases) < 2:
            raise DevcheckError(f"the index has {len(releases)} releases of {self._package} from {oldest} to {newest}")
        self._say(
            f"{len(releases)} releases; about {2 + math.ceil(math.log2(len(releases) - 1))} will be downloaded and run"
        )
        change = search(releases, self._try)
        old, new = self._runs[change.before][0], self._runs[change.after][0]
        kind = "is fixed" if new == PASSES else "breaks" if old == PASSES else "changes"
        run, saved = self._runs[change.before if new == PASSES else change.after][1:]
        run.change = (
            f"it {kind} in {self._package} {change.after}: {change.before} gives {old}, {change.after} gives {new}"
        )
        if change.skipped:
            run.change += f"; or in {', '.join(map(str, change.skipped))}, which could not be tried"
        folder.save(saved, run)
        self._say(f"that run is saved in {folder.shown(saved)}")
        return run

    def _try(self, release: Version) -> Result | None:
        name = f"{self._package} {release}"
        try:
            overlay = self._overlays.install(f"{self._package}=={release}")
        except NotInstallable as error:
            return self._skip(name, f"it cannot be installed: {error}")
        if problem := self._overlays.import_error(overlay):
            return self._skip(name, f"it cannot be imported: {problem}")
        run_folder, run = folder.create(self._out), folder.new_run("watch", self._command)
        outcome = watch.follow(run, self._command, run_folder, self._limits, None, in_front([overlay]))
        outcome.versions[self._package] = str(release)
        folder.save(run_folder, run)
        if outcome.is_interrupted:
            raise KeyboardInterrupt
        if outcome.beyond_emulation:
            return self._skip(name, outcome.gaps[0])
        if outcome.gaps and _result(outcome, self._strict) == PASSES and outcome.ranks:
            raise DevcheckError(outcome.gaps[0])
        self._runs[release] = (_result(outcome, self._strict), run, run_folder)
        self._say(f"{name}: {self._runs[release][0]}")
        return self._runs[release][0]

    def _skip(self, name: str, why: str) -> Result | None:
        self._say(f"{name}: skipped, as {why}")
        return None


def search(releases: list[Version], outcome_of: Callable[[Version], object | None]) -> Change:
    """`outcome_of` gives None for a release that cannot be tried, and is asked once about each."""
    outcomes: dict[Version, object | None] = {}

    def first_usable(candidates: list[Version]) -> Version | None:
        for release in candidates:
            if release not in outcomes:
                outcomes[release] = outcome_of(release)
            if outcomes[release] is not None:
                return release
        return None

    low = first_usable(releases)
    high = first_usable(releases[::-1])
    if low is None or high is None or low == high:
        raise DevcheckError("fewer than two of these releases can be installed and imported here")
    if outcomes[low] == outcomes[high]:
        raise DevcheckError(
            f"the outcome is the same at {low} and {high} ({outcomes[low]}), so there is no change to find"
        )
    while True:
        between = [release for release in releases if low < release < high]
        middle = first_usable(sorted(between, key=lambda release: abs(between.index(release) - len(between) // 2)))
        if middle is None:
            return Change(low, high, between)
        low, high = (middle, high) if outcomes[middle] == outcomes[low] else (low, middle)
