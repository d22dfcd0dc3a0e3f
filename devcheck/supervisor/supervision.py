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
from ..diagnosis.job import Job
from ..diagnosis.records import EndedRecord
from ..diagnosis.source import Sources
from ..diagnosis.waiting import Standstill
from ..diagnosis.world import Process, World
from ..report.run import Outcome, RankText
from . import tree
from .gpu_sampling import GpuSampler
from .host_waits import HostWaits
from .journals import Journals, is_alive
from .manifests import Summary
from .nodes import Nodes
from .signals import PASSED_ON, Received, Signals
from .watchdog import Listener, Watchdog

HEARING_S = 4.5
CALM_POLL_S, ALERT_POLL_S = 0.1, 0.02
STARTING_SCAN_S, RUNNING_SCAN_S = 0.4, 5.0  # the first is shorter than any `import torch`


@dataclass(frozen=True)
class Limits:
    timeout_s: float | None = None
    grace_s: float = 30
    stall_after_s: float = 60
    ignored: frozenset[str] = frozenset()
    virtual_gpus: int | None = None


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
        self.watchdog = Watchdog(self.job, sources, limits.stall_after_s, limits.ignored)
        self.nodes = Nodes(records.parent, self.journals, meets_nodes)
        self.stopped: Any = ""
        self._roots: list[int] = []
        self._started = self._stopped_at = self._next_scan = time.monotonic()
        self._kill_at: float | None = None
        self._deferred: dict[psutil.Process, int] = {}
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
            # A stopped job is reported once it is gone, so that its last words do not bury the finding.
            hushed = self.stopped == "proof" and not over and time.monotonic() < self._stopped_at + 0.5
            if listener and not hushed and self.watchdog.announce(listener) and changed:
                changed()
            if over:
                self.gpus.stop()
                self._guarded(self._leave_other_nodes)
                return self.outcome()
            alert = self.watchdog.is_pending or self.stopped or (self.nodes.led and self.nodes.led.urgent)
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

    def _handles(self, wanted: Callable[[Process], bool]) -> set[psutil.Process]:
        return {handle for process, handle in self.journals.handles.items() if wanted(process) and is_alive(handle)}

    def _review(self, status: int | None) -> None:
        self.journals.poll()
        self.gpus.merge()
        self.nodes.exchange(frozen=bool(self.stopped))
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
            self._end_for_proof(self._handles(lambda each: awaited(each) is not None))
        for world, standstill in proved.items():
            self._end_world(world, standstill)
        if time.monotonic() >= self._next_scan and status is None:
            running = any(
                world.joined and not any(each.is_over for each in world.ranks.values()) for world in self.job.worlds
            )
            self._next_scan = time.monotonic() + (RUNNING_SCAN_S if running else STARTING_SCAN_S)
            for process in self.tree.without_agent():
                if not tree.ancestors(process) & self._handles(lambda each: each.seat is not None):  # a rank's helper
                    self._unobserved[process] = tree.command_line(process)

    def _end_world(self, world: World, standstill: Standstill) -> None:
        stuck = self._handles(standstill.processes.__contains__)
        started_here = (each.process for each in self.journals.local() if each.process)
        others = {each for each in started_here if each.world not in (None, world) and not (each.is_over or each.left)}
        if self.stopped or others - standstill.processes:
            self.watchdog.freeze(world)
            tree.kill(self._with_workers(stuck))
            return
        self._end_for_proof(stuck)

    def _end_for_proof(self, stuck: set[psutil.Process]) -> None:
        self.nodes.own.proved = self.watchdog.findings
        if self.nodes.peers:
            self.nodes.own.summary = self._summary(detailed=True)
        self.nodes.publish(frozen=False)
        # Launchers would only print the fallout, and slowly.
        above = {ancestor for each in stuck for ancestor in tree.ancestors(each)}
        tree.kill(
            self._with_workers(stuck) | (above & self._handles(lambda each: each.runs_torch and each.world is None))
        )
        self._stop("proof", signal.SIGTERM)

    def _with_workers(self, ranks: set[psutil.Process]) -> set[psutil.Process]:
        return ranks | (tree.descendants(ranks) - self._handles(lambda each: each.world is not None))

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
            summary.gaps = coverage.gaps(job, [])
            summary.timeline = timeline.timeline(job, conclusions, sources)
            summary.waits = timeline.waits(job, conclusions, sources)
        return summary

    def _enforce_limits(self) -> None:
        now, timeout_s = time.monotonic(), self.limits.timeout_s
        if timeout_s is not None and not self.stopped and now - self._started >= timeout_s and not self._is_over():
            self._guarded(self.watchdog.time_out, timeout_s)
            self._stop("timeout", signal.SIGTERM)
        if self._kill_at is not None and now >= self._kill_at:
            self.tree.kill_all()
        for parent in [each for each in self._deferred if not tree.descendants([each]) & self._ranks()]:
            tree.send([parent], self._deferred.pop(parent))

    def _ranks(self) -> set[psutil.Process]:
        return self._handles(lambda each: each.seat is not None)

    def _pass_on(self, received: Received) -> None:
        self.tree.bystanders.add(self.signals.witness)
        self._guarded(self.journals.poll)  # a rank that has only just started must be known as one
        if received.number in PASSED_ON:
            roots = [each for each in self.tree.processes() if each.pid in self._roots]
            tree.send([] if received.by_group else roots, received.number)
        elif not self.stopped:
            self._stop(received.number.name, received.number, received.by_group)
        elif received.number == signal.SIGINT:  # the user will not wait for the grace to pass
            self.stopped, self._kill_at = "SIGINT", 0
        elif self.stopped == "timeout":  # so that `run` does not go on to its next job
            self.stopped = received.number.name

    def _stop(self, reason: str, number: int, by_group: bool = False) -> None:
        """Each process gets the signal once: a second one would interrupt the checkpoint that the first began."""
        self.watchdog.freeze()
        self.stopped, self._stopped_at = reason, time.monotonic()
        self._kill_at = self._stopped_at + self.limits.grace_s
        everyone, ranks = set(self.tree.processes()), self._ranks()
        launchers = self._handles(lambda each: each.is_launcher) if reason != "proof" else set()
        with_torch = self._handles(lambda each: each.runs_torch)
        # A launcher signals its ranks, a rank ends its own workers, and a process past its last line is flushing files.
        spared = tree.descendants(launchers) | (tree.descendants(ranks or with_torch) - ranks - with_torch)
        spared |= self._handles(lambda each: each.exit is not None)
        if by_group:
            spared |= {each for each in everyone if tree.group_of(each) == os.getpgrp()}
        # `mp.spawn`'s ranks are interrupted when their parent dies.
        parents = {each for each in with_torch - ranks - launchers - spared if tree.descendants([each]) & ranks}
        self._deferred = dict.fromkeys(parents, number)
        tree.send(everyone - spared - parents, number)
        tree.send(everyone, signal.SIGCONT)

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
        seen = self._summary(detailed=not self._own_error)
        if self.nodes.led and (whole := self.nodes.led.summary):
            seen = replace(whole, timeline=whole.timeline or seen.timeline, waits=whole.waits or seen.waits)
            gaps = list(dict.fromkeys([*gaps, *whole.gaps]))
        return Outcome(
            findings=self.watchdog.findings,
            status=self._status() if finished else None,
            stopped=self.stopped,
            gaps=gaps,
            beyond_emulation=bool(limit_met(job)),
            notices=[*job.notices, *seen.notices],
            gpus=self.gpus.table(),
            ranks=seen.ranks,
            collectives=seen.collectives,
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
