"""Runs a scenario's paths, and the single process that they are compared with."""

import contextlib
import difflib
import functools
import json
import math
import subprocess
import sys
import tempfile
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...checks import wording
from ...checks.outcome import Outcome, RankText
from ...report.privacy.redaction import MOST_DEPTH
from ...report.run import ScenarioResult
from ...report.text import tail
from ...sources import nvml
from ...supervisor.foreground import Foreground
from ..overlays import Overlays
from . import comparison
from .launcher import Launcher
from .releases import too_old
from .scenario import Scenario, Settings

RESULT_PREFIX = "result:"
LOG_TAIL_CHARACTERS = 8_000


class ScenarioRunner:
    def __init__(
        self,
        run_folder: Path,
        foreground: Foreground,
        progress: Callable[[str], None],
        say: Callable[[str], None],
        virtual: bool | None,
    ) -> None:
        """`virtual` is None to use real GPUs where there are enough."""
        self._folder, self._foreground, self._progress = run_folder, foreground, progress
        self._virtual, self._say = virtual, say
        self._launchers: dict[bool, Launcher] = {}

    def close(self) -> None:
        for launcher in self._launchers.values():
            launcher.close()

    def _launcher(self, virtual: bool) -> Launcher:
        if virtual not in self._launchers:
            self._launchers[virtual] = Launcher(self._folder / f"scratch-{int(virtual)}", self._foreground, virtual, [])
        return self._launchers[virtual]

    def _plan(self, scenario: Scenario, ranks: int, missing: str) -> tuple[ScenarioResult, bool]:
        """A result that has a reason if the scenario must be skipped, and whether it runs on virtual GPUs."""
        settings, wanted = scenario.settings, _gpus(scenario.settings, ranks)
        result = ScenarioResult(
            name=scenario.name, status="skipped", summary=settings.summary, ranks=ranks, reason=missing
        )
        lacking = wanted > 0 and not self._virtual and wanted > real_gpus()
        if not missing and ranks < settings.min_ranks:
            result.reason = f"it needs at least {settings.min_ranks} ranks"
        elif not missing and lacking and self._virtual is False:
            result.reason = f"it needs {wording.count(wanted, 'real GPU')}, and this machine has {real_gpus()}"
        return result, lacking or (wanted > 0 and bool(self._virtual))

    def run(self, scenario: Scenario, ranks: int, paths: list[str]) -> ScenarioResult:
        scripts = {path: script for path in paths if (script := scenario.script(path))}
        result, virtual = self._plan(scenario, ranks, too_old(scenario) if scripts else "it has no fixed path")
        if result.reason:
            return result
        launcher, folder = self._launcher(virtual), Path(tempfile.mkdtemp(prefix=f"{scenario.name}-", dir=self._folder))
        reference = scenario.script("fixed") or scripts["buggy"]
        single = self._run_path(launcher, scenario, "single-process", reference, 1, folder, None)
        result.expected, result.diff = single.result, _diff(scenario)
        for path, script in scripts.items():
            setattr(result, path, self._run_path(launcher, scenario, path, script, ranks, folder, single.result))
        result.status, result.reason = comparison.judge(result.buggy, result.fixed, scenario.settings)
        if scenario.script("fixed"):
            _require_result(result, single, reference, scenario.settings)
        return result

    def run_original(self, scenario: Scenario, ranks: int, paths: list[str]) -> ScenarioResult:
        """`original.py` on the last buggy release and on the first fixed one."""
        original, script = scenario.settings.original, scenario.script("original")
        if original is None or script is None:
            return self._plan(scenario, ranks, "it has no original")[0]
        needs_gpus = scenario.settings.needs_gpus if original.needs_gpus is None else original.needs_gpus
        settings = replace(
            scenario.settings, finding=original.finding or scenario.settings.finding, needs_gpus=needs_gpus
        )
        scenario = scenario._replace(settings=settings)
        releases = {path: getattr(original, path) for path in paths if getattr(original, path)}
        result, virtual = self._plan(scenario, ranks, "" if releases else "no release has fixed it")
        if result.reason:
            return result
        result.releases = [" with ".join(each) for each in releases.values()]
        folder, installer = (
            Path(tempfile.mkdtemp(prefix=f"{scenario.name}-", dir=self._folder)),
            Overlays(sys.executable, self._say),
        )
        single = None
        for path, requirements in reversed(releases.items()):
            with self._foreground.released():
                overlays = [installer.install(each) for each in [*requirements, *original.needs]]
            with contextlib.closing(Launcher(folder / "scratch", self._foreground, virtual, overlays)) as launcher:
                if path == "fixed":
                    single = self._run_path(launcher, scenario, "single-process", script, 1, folder, None)
                    result.expected = single.result
                setattr(result, path, self._run_path(launcher, scenario, path, script, ranks, folder, result.expected))
        result.status, result.reason = comparison.judge(result.buggy, result.fixed, settings)
        if result.buggy and result.status == "reproduced":
            appeared = any(original.error in each.text for each in result.buggy.tracebacks) or not original.error
            said = f"the reported error, {original.error or settings.finding},"
            result.status, result.reason = (
                ("reproduced", f"{said} appeared") if appeared else ("failed", f"{said} did not appear")
            )
            result.reason += "; the fixed release gives the single-process value" * bool(result.fixed)
        if single:
            _require_result(result, single, script, settings)
        return result

    def _run_path(
        self, launcher: Launcher, scenario: Scenario, path: str, script: Path, ranks: int, folder: Path, expected: Any
    ) -> Outcome:
        self._progress(f"{scenario.name}: {path} path, {wording.count(ranks, 'rank')}")
        processes = ranks if scenario.settings.parallel == "ddp" else 1
        gpus = _gpus(scenario.settings, ranks)
        outcome = launcher.run(script, processes, folder / path, scenario.settings.deadline, gpus)
        logs = {rank: _read(folder / path / f"rank-{rank}.log") for rank in range(processes)}
        outcome.logs = [RankText(who, tail(text, LOG_TAIL_CHARACTERS)) for who, text in wording.fold(logs, str) if text]
        # Any rank may print the result, and the one furthest from the truth counts.
        results = [(comparison.difference(each, expected), each) for log in logs.values() for each in _result_in(log)]
        worst = max(results, key=lambda pair: math.inf if pair[0] is None else pair[0], default=(None, None))
        outcome.difference, outcome.result = worst
        return outcome


def _require_result(result: ScenarioResult, single: Outcome, script: Path, settings: Settings) -> None:
    if single.result is None:
        cause = single.findings[0].summary if single.findings else ""
        problem = f"{script.name} in one process {comparison.flaw(single, settings).text}"
        result.status, result.reason = "failed", ": ".join(filter(None, [problem, cause]))


def _gpus(settings: Settings, ranks: int) -> int:
    return ranks + settings.spare_gpus if settings.needs_gpus or settings.parallel == "dp" else 0


@functools.cache
def real_gpus() -> int:
    """Those that this environment's torch can use, which a driver alone does not tell."""
    if not nvml.survey().gpus:
        return 0
    asking = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(asking, capture_output=True, text=True).stdout.strip() or 0)


def _read(log: Path) -> str:
    return log.read_text(errors="replace") if log.exists() else ""


def _result_in(log: str) -> list[Any]:
    lines = [line.removeprefix(RESULT_PREFIX).strip() for line in log.splitlines() if line.startswith(RESULT_PREFIX)]
    if not lines:
        return []
    with contextlib.suppress(ValueError, RecursionError):
        result = json.loads(lines[-1], parse_constant=str, parse_float=_finite_or_text)
        msgspec.json.encode(result)  # refuses half of a surrogate pair, as saving the run would
        if _is_within(result, MOST_DEPTH):
            return [result]
    return lines[-1:]  # what cannot be kept as a value is compared as text


def _finite_or_text(number: str) -> float | str:
    return float(number) if math.isfinite(float(number)) else number


def _is_within(value: Any, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth >= 0 and all(_is_within(each, depth - 1) for each in inner)


def _diff(scenario: Scenario) -> str:
    texts = []
    for path in ("buggy", "fixed"):
        with (
            contextlib.suppress(SyntaxError, ValueError, OSError),
            tokenize.open(scenario.folder / f"{path}.py") as file,
        ):
            texts.append(file.read().splitlines())
    if len(texts) < 2:
        return ""
    return "\n".join(difflib.unified_diff(texts[0], texts[1], "buggy.py", "fixed.py", n=1, lineterm=""))
