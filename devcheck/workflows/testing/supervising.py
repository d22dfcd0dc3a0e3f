"""The process that watches one pytest process, and all that its tests start. No mock of a test's can reach it.

python -m devcheck.workflows.testing.supervising FOLDER VIRTUAL_GPUS STOP_AFTER_S
"""

import os
import re
import select
import shutil
import sys
import time
from collections.abc import Hashable
from pathlib import Path

import msgspec
import psutil

from ...checks import gaps
from ...checks.failures.crashes import RANK_CRASH
from ...checks.findings import Finding
from ...checks.registry import Conclusion
from ...model.world import Process, World
from ...report import diagnostic
from ...report.terminal import Terminal
from ...supervisor.policy import Limits
from ...supervisor.session import Session
from ...supervisor.tree import RunnersTree
from ...supervisor.watchdog import SETTLE_S, identity
from .messages import Found, Question, Verdict

_STARTS_PYTEST = re.compile(r"(<string>|.*/pytest):")  # the first is a worker of xdist


class Judge:
    def __init__(self, session: Session, runner: int) -> None:
        self._session, self._job, self._runner = session, session.job, runner
        self._told: set[tuple[World | None, Hashable]] = set()  # a world may outlive its test

    def answer(self, question: Question) -> Verdict:
        conclusions, has_stopped = self._conclusions(question.has_failed), self._session.has_stopped_ranks
        fresh = [each for each in conclusions if (each.world, identity(each.finding)) not in self._told]
        self._told |= {(each.world, identity(each.finding)) for each in fresh}
        shown = [each.finding for each in fresh if self._counts(each, question.has_failed or has_stopped)]
        for finding in shown:
            finding.notes = [each for each in finding.notes if not each.startswith("this is in the test")]
            for site in finding.sites:
                site.callers = [each for each in site.callers if not _STARTS_PYTEST.match(each)]
        found = [Found(each.code, each.severity, diagnostic.render(each).plain) for each in shown]
        verdict = Verdict(found, has_stopped, gaps.limit_met(self._job))
        if question.is_last:
            verdict.gaps = [each for each in self._session.gaps() if each != verdict.limit]
            self._session.forget_finished(self._runner)
            self._told = {each for each in self._told if each[0] in self._job.worlds}
        return verdict

    def _conclusions(self, has_failed: bool) -> list[Conclusion]:
        """Final ones, unless ranks live on, as those of a pool do."""
        session, deadline = self._session, time.monotonic() + 2 * SETTLE_S
        session.review()
        if all(each.is_over or each.pid == self._runner for each in self._job.processes if each.world):
            return session.review(int(has_failed))
        while session.is_pending and time.monotonic() < deadline:
            time.sleep(session.pause_s)
            session.review()
        return session.review()

    def _counts(self, conclusion: Conclusion, has_failed: bool) -> bool:
        finding, death = conclusion.finding, conclusion.death
        if finding.code == RANK_CRASH.name and death and death.process.pid == self._runner:
            return False  # pytest shows that error itself
        if finding.severity != "error" or has_failed:
            return finding.severity != "note"
        # An error that was raised in a test that has passed was expected.
        return not death and not any(map(_has_raised, conclusion.world.ranks.values() if conclusion.world else ()))


class Standstills:
    """A test that devcheck may not stop has no report yet, so its finding goes straight to the terminal."""

    def __init__(self) -> None:
        self._latest: Finding | None = None

    def found(self, finding: Finding) -> None:
        self._latest = finding if finding.severity == "error" else self._latest
        if finding.way_out:
            self.say(f"lets the test run on, because {finding.way_out}")

    def withdrawn(self, finding: Finding) -> None:
        self._latest = None

    def say(self, message: str) -> None:
        if self._latest:
            Terminal().found(self._latest)
            Terminal().say(f"{message}; `-o devcheck_stop_after=S` ends a standstill anyway")


def _has_raised(rank: Process) -> bool:
    return bool(rank.ending.crash or rank.status or rank.trouble.raised_at)


def serve(folder: Path, limits: Limits) -> None:
    runner = os.getppid()
    session = Session(folder, limits, Standstills(), RunnersTree(psutil.Process(runner)))
    judge = Judge(session, runner)
    print(msgspec.json.encode(session.environment()).decode(), flush=True)
    while os.getppid() == runner:
        if not select.select([sys.stdin], [], [], session.pause_s)[0]:
            session.poll()
        elif line := sys.stdin.readline().strip():
            print(msgspec.json.encode(judge.answer(msgspec.json.decode(line, type=Question))).decode(), flush=True)
        else:
            return
    for finding in session.outcome().failing(strict=False)[:1]:  # pytest was stuck beyond release, or has crashed
        print(diagnostic.render(finding).plain, file=sys.stderr)


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]), Limits(virtual_gpus=int(sys.argv[2]) or None, stop_after_s=float(sys.argv[3])))
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
