"""In pytest's process: asks the supervisor about each test, and puts the answer into that test's report."""

import contextlib
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator
from typing import Any

import msgspec
import pytest

from ...checks import explanations
from ...errors import DevcheckError
from ...protocol import environment
from . import own_agent
from .messages import Question, Verdict
from .rerun import OwnRank


def install(config: pytest.Config, gpus: int, stop_after_s: float, is_strict: bool) -> None:
    config.pluginmanager.register(Summary())
    # xdist runs this in each of its workers too, through execnet.
    is_worker = any(each.frame.f_globals.get("__name__") == "__channelexec__" for each in inspect.stack(0))
    if is_worker or not getattr(config.known_args_namespace, "numprocesses", None):
        with _uncaptured(config):
            supervisor = Supervisor(gpus, stop_after_s)
        config.add_cleanup(supervisor.close)
        own_agent.start()
        config.pluginmanager.register(Watching(supervisor, is_strict))


def _uncaptured(config: pytest.Config) -> Any:
    capture: Any = config.pluginmanager.getplugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


class Supervisor:
    def __init__(self, gpus: int, stop_after_s: float) -> None:
        arguments = [tempfile.mkdtemp(prefix="devcheck-pytest-"), str(gpus), str(stop_after_s)]
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.supervising", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for pytest
        )
        os.environ.update(self._answer(dict[str, str]), **{environment.RUNNER: "1"})

    def _answer(self, kind: Any) -> Any:
        if not (line := self._process.stdout.readline()):
            pytest.exit("devcheck's supervisor has ended, so no further test can be checked", returncode=3)
        return msgspec.json.decode(line, type=kind)

    def ask(self, question: Question) -> Verdict:
        own_agent.flush()
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), msgspec.json.encode(question) + b"\n")
        return self._answer(Verdict)

    def close(self) -> None:
        self._process.communicate(b"\n")  # a forked child may hold the pipe open


class Watching:
    def __init__(self, supervisor: Supervisor, is_strict: bool) -> None:
        self._supervisor, self._is_strict, self._own_rank = supervisor, is_strict, OwnRank()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            try:
                for code in _marked(item, "ignore") | _marked(item, "expect"):
                    explanations.require_known(code)
            except DevcheckError as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._own_rank.begin()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)  # so that `xfail` is applied to the result
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "setup" and not report.failed:
            return report
        if report.failed and call.excinfo:
            own_agent.record_failure(call.excinfo.value)
        if call.when == "call":
            self._own_rank.end(has_failed=report.failed)
        verdict = self._supervisor.ask(Question(report.failed, is_last=call.when == "teardown"))
        _apply(verdict, report, item, self._is_strict)
        return report


def _marked(item: pytest.Item, name: str) -> set[str]:
    given = [marker.kwargs.get(name, ()) for marker in item.iter_markers("devcheck")]
    return {code for each in given for code in ([each] if isinstance(each, str) else each)}


def _apply(verdict: Verdict, report: Any, item: pytest.Item, is_strict: bool) -> None:
    expected = _marked(item, "expect")
    shown_by_pytest = {"rank-crash"} if item.get_closest_marker("ranks") and not verdict.has_stopped else set()
    findings = [
        each for each in verdict.findings if each.code not in expected | _marked(item, "ignore") | shown_by_pytest
    ]
    failing = [each.text for each in findings if each.severity == "error" or is_strict]
    missing = expected - {each.code for each in verdict.findings} if report.when == "call" else set()
    report.devcheck_warnings = [each.text for each in findings if each.text not in failing] + verdict.gaps
    if failing:
        own = [str(report.longrepr)] * (report.failed and not verdict.has_stopped)
        report.outcome, report.longrepr = "failed", "\n\n".join([*failing, *own])
    elif verdict.limit and report.failed:
        report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, verdict.limit)
    elif missing and report.passed:
        report.outcome, report.longrepr = "failed", f"devcheck did not find the expected {', '.join(sorted(missing))}"
    elif report.failed and any(each.code in expected and each.severity == "error" for each in verdict.findings):
        report.outcome, report.longrepr = "passed", None


class Summary:
    """Under xdist this runs in the controller, which has only the reports."""

    def __init__(self) -> None:
        self._warnings: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._warnings += [f"{report.nodeid}\n{each}\n" for each in getattr(report, "devcheck_warnings", ())]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._warnings:
            terminalreporter.section("devcheck's warnings", yellow=True)
            terminalreporter.line("\n".join(self._warnings))
