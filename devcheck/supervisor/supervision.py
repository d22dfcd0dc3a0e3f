"""Follows one job from its start to its end."""

import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from ..diagnosis import coverage, timeline, wording
from ..diagnosis.delays import awaited
from ..diagnosis.emulation import limit_met
from ..diagnosis.findings import Site
from ..diagnosis.job import Job
from ..diagnosis.records import EndedRecord
from ..diagnosis.source import Sources
from ..diagnosis.stalls import stacks
from ..diagnosis.world import Process, World
from ..report.run import Outcome, RankText
from . import tree
from .gpu_sampling import GpuSampler
from .host_waits import HostWaits
from .journals import Journals
from .manifests import Summary
from .nodes import Nodes
from .signals import PASSED_ON, Received, Signals
from .stopping import Stopper
from .unfinished import UnfinishedWork
from .watchdog import Listener, Watchdog

HEARING_S = 4.5
HUSH_S = 0.4
MOST_SURVIVED = 5
CALM_POLL_S, ALERT_POLL_S = 0.1, 0.02
STARTING_SCAN_S, RUNNING_SCAN_S = 0.4, 5.0  # the first is shorter than any `import torch`


@dataclass(frozen=True)
class Limits:
    timeout_s: float | None = None
    grace_s: float = 30
    stall_after_s: float = 60
    ignored: frozenset[str] = frozenset()
    virtual_gpus: int | None = None
    stop_after_s: float | None = None


@dataclass
class _Ending:
    """Stuck ranks that are about to be killed."""

    stuck: set[Process]
    work: UnfinishedWork
    since: float
    reason: str
    waits_for: str = ""


class Supervision:
    def __init__(
        self, records: Path, source_folder: str, limits: Limits, signals: Signals, meets_nodes: bool = False
    ) -> None:
        self.limits, self.signals = limits, signals
        self.job, self.tree = Job(bool(limits.virtual_gpus)), tree.Tree()
        self.job.slurm_step = os.environ.get("SLURM_STEP_ID")
        self.gpus, self._host_waits = GpuSampler(self.job), HostWaits(self.job)
        sources = Sources(source_folder)
        self.journals = Journals(records, self.job, sources)
        self.watchdog = Watchdog(self.job, sources, limits.stall_after_s, limits.ignored, limits.stop_after_s)
        self.nodes = Nodes(records.parent, self.journals, meets_nodes)
        self.stopped: Any = ""
        self._roots: list[int] = []
        self._started = self._stopped_at = self._next_scan = time.monotonic()
        self._stopper = Stopper(self.tree, self.journals, limits.grace_s)
        self._handles = self._stopper.handles
        self._endings: dict[World | None, _Ending] = {}  # None: proved on another node
        self._stacks: list[Site] = []
        self._told: set[str] = set()
        self._unobserved: dict[psutil.Process, str] = {}
        self._own_error = ""

    def follow(
        self, roots: list[int], listener: Listener | None = None, changed: Callable[[], None] | None = None
    ) -> Outcome:
        self._roots, self._started = roots, time.monotonic()
        while True:
            self._reap()
            over = self._is_over()
            if over:
                self._guarded(self.journals.end_elsewhere)
                self._guarded(self._hear_other_nodes)
            self._guarded(self._review, self._status() if over else None)
            self._enforce_limits()
            self._guarded(self._end_stuck_ranks)
            # A stopped job is reported once it is gone, so that its last words do not bury the finding.
            is_ending = self.stopped in ("proof", "stop-after") or self._endings
            hushed = is_ending and not over and time.monotonic() < self._stopped_at + HUSH_S
            if listener and not hushed:
                if self.watchdog.announce(listener) and changed:
                    changed()
                self._tell(listener)
            if over:
                self.gpus.stop()
                self._guarded(self._leave_other_nodes)
                return self.outcome()
            alert = self.watchdog.is_pending or is_ending or self.stopped or (self.nodes.led and self.nodes.led.urgent)
            if received := self.signals.wait(ALERT_POLL_S if alert else CALM_POLL_S):
                self._pass_on(received)

    def _guarded(self, step: Callable[..., None], *args: Any) -> None:
        """After an error of its own devcheck only waits for the job, which must not suffer from it."""
        if not self._own_error:
            try:
                step(*args)
            except Exception:
                self._own_error = traceback.format_exc()

    def _reap(self) -> None:
        for pid, status in self.tree.reap().items():
            self.job.ended("", EndedRecord(pid, time.monotonic(), status))

    def _status(self) -> int:
        status = next(filter(None, (self.tree.statuses.get(root) for root in self._roots)), 0)
        return 128 - status if status < 0 else status

    def _is_over(self) -> bool:
        """Ranks may outlive the command that started them. Other background processes are not devcheck's to end."""
        if any(root not in self.tree.statuses for root in self._roots):
            return False
        self._guarded(self.journals.poll)
        left = self.tree.processes()
        if self.stopped or not any(process.runs_torch for process in self.job.processes):
            return not (left if self.stopped else [each for each in left if tree.may_become_a_rank(each)])
        working = self._handles(lambda process: process.runs_torch or process.seat is not None)
        return not working & set(left)

    def _tell(self, listener: Listener) -> None:
        """Of what has vanished, and of what holds up a stop."""
        news = {
            each.waits_for[:4]: f"{each.waits_for}: stopping waits for that, up to the grace"
            for each in self._endings.values()
            if each.waits_for
        }
        if self.journals.has_vanished:
            news["run folder"] = f"{self._vanished()}; the job runs on"
        if not os.path.isdir(self.watchdog.sources.folder):
            news["working folder"] = f"the working folder {self.watchdog.sources.folder.rstrip('/')} has vanished"
        for key in sorted(news.keys() - self._told):
            listener.say(news[key])
        self._told |= news.keys()

    def _vanished(self) -> str:
        return (
            f"the run folder {self.journals.folder.parent} has vanished, so devcheck cannot check the rest of this job"
        )

    def _review(self, status: int | None) -> None:
        self.journals.poll()
        self.gpus.merge()
        self.nodes.exchange(frozen=bool(self.stopped))
        self.journals.delete_read(are_shared=bool(self.nodes.own.meetings))
        proved = self.watchdog.review(status, self.nodes.vanished(fatal=bool(status)))
        suspects = self.watchdog.suspects | self.nodes.suspects
        self._host_waits.look_at([each for each in self.journals.local() if each.process in suspects])
        if led := self.nodes.led:
            proved = {world: standstill for world, standstill in proved.items() if world.is_whole}
            self.watchdog.adopt(led.summary.findings if led.summary else [], is_over=status is not None)
        elif self.nodes.peers:
            ranks = sorted(each.rank or 0 for each in self.watchdog.suspects if each.node)
            self.nodes.lead(self._summary(detailed=False), self.watchdog.is_pending, ranks, bool(self.stopped))
        if not self.stopped and (theirs := self.nodes.proved_elsewhere()):
            self.watchdog.adopt(theirs, is_over=False)
            self._plan_ending(None, {each for each in self.job.processes if awaited(each)}, "proof")
        for world, standstill in proved.items():
            self._plan_ending(world, standstill.processes, "stop-after" if standstill.undoable else "proof")
        # The work that a stop was waiting for may have undone the wait.
        self._endings = {world: each for world, each in self._endings.items() if world is None or world in proved}
        if time.monotonic() >= self._next_scan and status is None:
            running = any(
                world.joined and not any(each.is_over for each in world.ranks.values()) for world in self.job.worlds
            )
            self._next_scan = time.monotonic() + (RUNNING_SCAN_S if running else STARTING_SCAN_S)
            for process in self.tree.without_agent():
                if not tree.ancestors(process) & self._handles(lambda each: each.seat is not None):  # a rank's helper
                    self._unobserved[process] = tree.command_line(process)

    def _plan_ending(self, world: World | None, stuck: set[Process], reason: str) -> None:
        worlds = {each.world for each in stuck}
        local = [each for each in self.journals.local() if each.process and each.handle]
        held = [each for each in local if each.process in stuck]
        free = [each for each in local if each not in held and each.process and _is_at_large(each.process, worlds)]
        others = set(self.tree.processes()) - {each.handle for each in local if each.process and each.process.world}
        known = self._endings.get(world)
        if known is None or known.stuck != stuck:
            work = UnfinishedWork(held, free, others, self.journals.folder.parent)
            self._endings[world] = _Ending(stuck, work, known.since if known else time.monotonic(), reason)
        if known is None and not self.stopped:
            self._stopped_at = time.monotonic()

    def _end_stuck_ranks(self) -> None:
        for world, ending in list(self._endings.items()):
            ending.waits_for = ending.work.describe() if time.monotonic() - ending.since < self.limits.grace_s else ""
            if not ending.waits_for and ending.work.is_flushed():
                del self._endings[world]
                self._kill(world, ending)

    def _kill(self, world: World | None, ending: _Ending) -> None:
        stuck = self._handles(ending.stuck.__contains__)
        started_here = (each.process for each in self.journals.local() if each.process)
        others = {each for each in started_here if each.world not in (None, world) and not (each.is_over or each.left)}
        if self.stopped or (world and others - ending.stuck):  # another job of the command runs on
            self.watchdog.freeze(world)
            self._stopper.kill_stuck(stuck, with_launchers=False)
            return
        self.nodes.own.proved = self.watchdog.findings
        if self.nodes.peers:
            self.nodes.own.summary = self._summary(detailed=True)
        self.nodes.publish(frozen=False)
        self._stopper.kill_stuck(stuck, with_launchers=True)
        self._stop(ending.reason, signal.SIGTERM)

    def _hear_other_nodes(self) -> None:
        """Every node reaches the same verdict, and the cause of a failure here may be on another."""
        nodes, frozen = self.nodes, bool(self.stopped)
        nodes.exchange(frozen)
        nodes.own.finished = True
        nodes.publish(frozen)
        leader, deadline = nodes.leader, time.monotonic() + HEARING_S
        while not frozen and not nodes.are_settled() and time.monotonic() < deadline:
            time.sleep(ALERT_POLL_S)
            self._review(None)
            if nodes.leader is not leader:
                leader, deadline = nodes.leader, time.monotonic() + HEARING_S

    def _leave_other_nodes(self) -> None:
        if self.nodes.peers:
            self.nodes.own.summary = self._summary(detailed=True)
        self.nodes.close(frozen=bool(self.stopped))

    def _summary(self, detailed: bool) -> Summary:
        job, conclusions, sources = self.job, self.watchdog.conclusions, self.watchdog.sources
        summary = Summary(self.watchdog.findings, job.ranks, job.collectives, coverage.remote_ranks(job))
        if detailed:
            summary.checked = coverage.checked(job)
            summary.gaps = coverage.gaps(job, [])
            summary.timeline = timeline.timeline(job, conclusions, sources)
            summary.waits = timeline.waits(job, conclusions, sources)
        return summary

    def _enforce_limits(self) -> None:
        now, timeout_s = time.monotonic(), self.limits.timeout_s
        if timeout_s is not None and not self.stopped and now - self._started >= timeout_s and not self._is_over():
            self._guarded(self.watchdog.time_out, timeout_s)
            self._stop("timeout", signal.SIGTERM)
        self._stopper.poll()

    def _pass_on(self, received: Received) -> None:
        self.tree.bystanders.add(self.signals.witness)
        if received.number not in PASSED_ON and not self.stopped:
            self._guarded(self._take_stacks)
        self._guarded(self.journals.poll)  # a rank that has only just started must be known as one
        if received.number in PASSED_ON:
            roots = [each for each in self.tree.processes() if each.pid in self._roots]
            tree.send([] if received.by_group else roots, received.number)
        elif not self.stopped:
            self._stop(received.number.name, received.number, received.by_group)
        elif received.number == signal.SIGINT:  # the user will not wait for the grace to pass
            self.stopped = "SIGINT"
            self._stopper.kill_now()
        elif self.stopped == "timeout":  # so that `run` does not go on to its next job
            self.stopped = received.number.name

    def _stop(self, reason: str, number: int, by_group: bool = False) -> None:
        self.watchdog.freeze()
        is_proved = reason in ("proof", "stop-after")
        self.stopped, self._stopped_at = reason, self._stopped_at if is_proved else time.monotonic()
        self._stopper.ask_to_end(number, through_launchers=not is_proved, by_group=by_group)

    def _take_stacks(self) -> None:
        """From the last reading: by now the ranks may have had the signal too."""
        if not any(each.code == "stall" or each.severity == "error" for each in self.watchdog.findings):
            self._stacks = stacks(self.job, self.watchdog.sources)

    def outcome(self) -> Outcome:
        job, finished = self.job, all(root in self.tree.statuses for root in self._roots)
        succeeded = finished and not self.stopped and self._status() == 0
        gaps = coverage.gaps(job, list(self._unobserved.values()))
        if not succeeded and not any(each.runs_torch or each.blind for each in job.processes) and not self._unobserved:
            gaps = []  # it ended before it came to torch
        texts = {
            each.seat or 0: text for each in job.processes if not each.is_launcher and (text := self._traceback(each))
        }
        tracebacks = [RankText(ranks, text) for ranks, text in wording.fold(texts, lambda text: text)]
        if own_error := self._own_error or next((fault.traceback for fault in job.faults), ""):
            tracebacks.append(RankText([], own_error))
        if self._own_error:
            gaps = [f"devcheck's analysis failed, so this job was not fully checked: {own_error.splitlines()[-1]}"]
        if self.journals.has_vanished:
            gaps = [self._vanished()]
        survived = [f"the command went on after this: {each.summary}" for each in self.watchdog.survived]
        seen = self._summary(detailed=not self._own_error)
        if self.nodes.led and (whole := self.nodes.led.summary):
            details = {name: getattr(whole, name) or getattr(seen, name) for name in ("timeline", "waits", "checked")}
            seen = replace(whole, **details)
            gaps = list(dict.fromkeys([*gaps, *whole.gaps]))
        return Outcome(
            findings=self.watchdog.findings,
            status=self._status() if finished else None,
            stopped=self.stopped,
            gaps=gaps,
            beyond_emulation=bool(limit_met(job)),
            notices=[*job.notices, *seen.notices, *survived[:MOST_SURVIVED]],
            gpus=self.gpus.table(),
            ranks=seen.ranks,
            collectives=seen.collectives,
            checked=seen.checked,
            stacks=self._stacks,
            seconds=round(time.monotonic() - self._started, 3),
            versions=job.versions,
            tracebacks=tracebacks,
            timeline=seen.timeline,
            waits=seen.waits,
        )

    def _traceback(self, process: Process) -> str:
        failure = process.crash.failure if process.crash else process.exit and process.exit.unwinding
        failure = failure or (process.unwound if self.stopped else None)
        return failure.traceback if failure else self.journals.fault_text(process)


def _is_at_large(process: Process, worlds: set[World | None]) -> bool:
    """A rank of a stuck world that can still get somewhere."""
    return process.world in worlds and not process.is_over and not process.crash
