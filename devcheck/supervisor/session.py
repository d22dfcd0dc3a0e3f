"""Follows one job from its start to its end.

A session handles no signal and waits for no child but its own, so it can live inside another program, on any thread.
foreground.py adds what a process that is devcheck's own can do.
"""

import contextlib
import os
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

from ..checks import gaps
from ..checks.outcome import Outcome, RankText, brief_outcome, outcome_of
from ..checks.registry import Conclusion
from ..checks.stalls import stalls
from ..checks.stalls.stalls import STALL
from ..errors import DevcheckError
from ..model.job import Job, Setting
from ..model.reading import Reader
from ..model.scripts import Site
from ..protocol import environment
from ..protocol.processes import EndedRecord
from ..sources.gpu_sampling import GpuSampler
from ..sources.host_waits import HostWaits
from ..sources.journals import Journals
from ..sources.processes import ancestors, command_line, runs_python
from .nodes import Nodes
from .policy import Limits, StopPolicy
from .tree import Tree, agent_environment
from .watchdog import Listener, Watchdog

HEARING_S = 4.5  # for the other nodes to say why the job has ended
HUSH_S = 0.4
CALM_POLL_S, ALERT_POLL_S = 0.1, 0.02
UNEVENTFUL_S = 0.45  # between two verdicts
STARTING_SCAN_S, RUNNING_SCAN_S = 0.4, 5.0  # the first is shorter than any `import torch`


class Session:
    def __init__(
        self,
        run_folder: Path,
        limits: Limits = Limits(),  # noqa: B008
        listener: Listener | None = None,
        tree: Tree | None = None,
        script_folder: str = "",
        meets_nodes: bool = False,
    ) -> None:
        """`script_folder` is what file names are shown relative to: by default the working folder."""
        self.limits, self.tree, self._listener = limits, tree or Tree(), listener
        self.records = run_folder / "records"
        self.records.mkdir(0o700)
        setting = Setting(bool(limits.virtual_gpus), os.environ.get("SLURM_STEP_ID"), environment.test_in(os.environ))
        self.job = Job(setting, script_folder or os.getcwd())
        self.on_change: Callable[[], None] = lambda: None  # of the findings that the listener has been told
        self._journals = Journals(self.records, Reader(self.job))
        self._gpus, self._host_waits = GpuSampler(self.job), HostWaits(self.job)
        self._watchdog = Watchdog(self.job, limits.stall_after_s, limits.ignored, limits.stop_after_s)
        self._nodes = Nodes(run_folder, self._journals, meets_nodes)
        self._policy = StopPolicy(limits, self.tree, self._journals, self._watchdog, self._publish_proof)
        self._started = self._next_scan = self._next_verdict = time.monotonic()
        self._stacks: list[Site] = []
        self._told: set[str] = set()
        self._own_error = ""

    def environment(self, variables: Mapping[str, str] = os.environ) -> dict[str, str]:
        """What a process needs to be watched."""
        steps = {environment.STEPS: str(self.limits.steps or "")}
        return agent_environment(self.records, self.limits.virtual_gpus, {**variables, **steps})

    def start(self, command: list[str], variables: Mapping[str, str] = os.environ) -> None:
        self.adopt(spawn(command, self.environment(variables)))

    def adopt(self, *pids: int) -> None:
        """Children of this process that run with `environment()`. The job is over when they and their ranks are."""
        self._started = time.monotonic()
        for pid in pids:
            self.tree.add_root(pid)

    def wait(self) -> Outcome:
        while not self.poll():
            time.sleep(self.pause_s)
        return self.outcome()

    def poll(self) -> bool:
        """Reads what is new, and acts on it. True once the job is over."""
        reader = self._journals.reader
        for pid, status in self.tree.reap().items():
            reader.ended(reader.ending_of("", pid), EndedRecord(pid, time.monotonic(), status))
        is_over = self._is_over()
        if is_over:
            self._guarded(self._journals.end_elsewhere)
            self._guarded(self._hear_other_nodes)
        self._guarded(self._review, self.tree.status if is_over else None)
        self._enforce_timeout()
        if self.limits.steps and not is_over:
            self._guarded(self._policy.end_after_steps)
        self._policy.poll()
        self._guarded(self._policy.carry_out)
        # A stopped job is reported once it is gone, so that its last words do not bury the finding.
        is_hushed = not is_over and time.monotonic() < (self._policy.proved_at or -HUSH_S) + HUSH_S
        if self._listener and not is_hushed:
            self._tell(self._listener)
        if is_over:
            self._gpus.stop()
            self._guarded(self._leave_other_nodes)
        return is_over

    @property
    def pause_s(self) -> float:
        """Before the next poll."""
        is_alert = self._watchdog.is_pending or self._policy.is_stopping or (self._nodes.led and self._nodes.led.urgent)
        return ALERT_POLL_S if is_alert else CALM_POLL_S

    @property
    def is_pending(self) -> bool:
        """A finding has yet to be confirmed."""
        return self._watchdog.is_pending

    @property
    def has_stopped_ranks(self) -> bool:
        """While the command went on."""
        return bool(self._policy.ended)

    def review(self, status: int | None = None) -> list[Conclusion]:
        """For a runner that waits for the verdict on a test. With a status, it is as if the command had ended so."""
        self._guarded(self._journals.poll)
        self._guarded(self._watchdog.review, status)
        return self._watchdog.conclusions

    def gaps(self) -> list[str]:
        if error := self._own_error:
            return [f"devcheck's analysis failed, so this job was not fully checked: {error.splitlines()[-1]}"]
        return gaps.gaps(self.job, has_succeeded=False)

    def forget_finished(self, runner: int) -> None:
        self._journals.forget_finished()
        self.job.forget_finished(self.job.find("", runner))
        self._watchdog.forget()
        self._policy.ended.clear()

    def interrupt(self, number: signal.Signals = signal.SIGTERM, by_group: bool = False) -> None:
        """Ends the job as Ctrl-C or a scheduler would. It may take the grace, so go on polling."""
        is_shown = any(each.code == STALL.name or each.severity == "error" for each in self._watchdog.findings)
        if not self._policy.stopped and not is_shown:  # from the last reading, before the ranks have moved
            self._guarded(lambda: self._stacks.extend(stalls.stacks(self.job)))
        self._guarded(self._journals.poll)  # a rank that has only just started must be known as one
        self._policy.interrupt(number, by_group)

    def _guarded(self, step: Callable[..., object], *args: Any) -> None:
        """After an error of its own devcheck only waits for the job, which must not suffer from it."""
        if not self._own_error:
            try:
                step(*args)
            except Exception:
                self._own_error = traceback.format_exc()

    def _is_over(self) -> bool:
        """Ranks may outlive the command that started them. Other background processes are not devcheck's to end."""
        if self.tree.status is None:
            return False
        self._guarded(self._journals.poll)
        self.tree.include(self._journals.handles.values())
        left = self.tree.processes()
        if self._policy.stopped:
            return not left
        if not any(process.role.runs_torch for process in self.job.processes):
            return not any(map(_may_become_a_rank, left))
        return not self._journals.living(lambda each: each.role.runs_torch or each.assigned_rank is not None) & set(
            left
        )

    def _review(self, status: int | None) -> None:
        nodes, watchdog, is_stopped = self._nodes, self._watchdog, bool(self._policy.stopped)
        self._journals.poll()
        self.tree.include(self._journals.handles.values())
        self._gpus.merge()
        nodes.exchange(frozen=is_stopped)
        self._journals.delete_read(are_shared=nodes.shares_records)
        if status is None and time.monotonic() < self._next_verdict and self._is_uneventful():
            return
        proved, self._next_verdict = watchdog.review(status), time.monotonic() + UNEVENTFUL_S
        suspects = watchdog.suspects | nodes.suspects
        self._host_waits.look_at([each for each in self._journals.local() if each.process in suspects])
        if led := nodes.led:
            proved = {world: standstill for world, standstill in proved.items() if world.is_whole}
            watchdog.adopt(led.summary.findings if led.summary else [], is_over=status is not None)
        elif nodes.peers:
            ranks = sorted(each.rank or 0 for each in watchdog.suspects if each.node)
            nodes.lead(brief_outcome(self.job, watchdog.conclusions), watchdog.is_pending, ranks, is_stopped)
        if not is_stopped and (theirs := nodes.proved_elsewhere()):
            watchdog.adopt(theirs, is_over=False)
            self._policy.end_waiting_ranks()
        self._policy.end_worlds(proved)
        if status is None and time.monotonic() >= self._next_scan:
            self._look_for_unobserved()

    def _is_uneventful(self) -> bool:
        """Every rank is at work, so a verdict can wait. It would take the CPU from one of them."""
        if self.pause_s != CALM_POLL_S or self._nodes.shares_records or self.limits.steps:
            return False
        ranks = [each for world in self.job.worlds for each in world.ranks.values()]
        return bool(ranks) and all(
            each.state and not (each.state.waits or each.state.launches or each.state.host or each.ending.first)
            for each in ranks
        )

    def _look_for_unobserved(self) -> None:
        worlds = (world for world in self.job.worlds if world.joined)
        is_running = any(not any(each.is_over for each in world.ranks.values()) for world in worlds)
        self._next_scan = time.monotonic() + (RUNNING_SCAN_S if is_running else STARTING_SCAN_S)
        for process in self.tree.without_agent():
            is_a_ranks_helper = ancestors(process) & self._journals.living(lambda each: each.assigned_rank is not None)
            if not is_a_ranks_helper and not self.job.outside.unobserved:
                self.job.outside.unobserved.append(command_line(process))

    def _enforce_timeout(self) -> None:
        limit_s = self.limits.timeout_s
        is_due = limit_s is not None and time.monotonic() - self._started >= limit_s
        if is_due and not self._policy.stopped and not self._is_over():
            self._guarded(self._watchdog.time_out, limit_s)
            self._policy.time_out()

    def _tell(self, listener: Listener) -> None:
        if self._watchdog.announce(listener):
            self.on_change()
        work, folder = self._policy.waits_for, self.job.scripts.folder
        news = {
            "work": work and f"{work}: stopping waits for that, up to the grace",
            "run folder": self._vanished() and f"{self._vanished()}; the job runs on",
            "working folder": "" if os.path.isdir(folder) else f"the working folder {folder.rstrip('/')} has vanished",
        }
        for topic, message in news.items():
            if message and topic not in self._told:
                self._told.add(topic)
                listener.say(message)

    def _vanished(self) -> str:
        message = f"the run folder {self.records.parent} has vanished, so devcheck cannot check the rest of this job"
        return message if self._journals.has_vanished else ""

    def _publish_proof(self) -> None:
        self._nodes.own.proved = self._watchdog.findings
        if self._nodes.peers:
            self._nodes.own.summary = self._seen_here()
        self._nodes.publish(frozen=False)

    def _hear_other_nodes(self) -> None:
        """Every node reaches the same verdict, and the cause of a failure here may be on another."""
        nodes, frozen = self._nodes, bool(self._policy.stopped)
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
        if self._nodes.peers:
            self._nodes.own.summary = self._seen_here()
        self._nodes.close(frozen=bool(self._policy.stopped))

    def _seen_here(self) -> Outcome:
        watchdog = self._watchdog
        return outcome_of(self.job, watchdog.conclusions, self.tree.status, self._policy.stopped, watchdog.survived)

    def outcome(self) -> Outcome:
        """So far, if the job is not over."""
        if self._own_error:
            outcome = Outcome(
                findings=self._watchdog.findings, gaps=self.gaps(), tracebacks=[RankText([], self._own_error)]
            )
            outcome.status, outcome.stopped = self.tree.status, self._policy.stopped
        else:
            outcome = self._nodes.with_leaders_view(self._seen_here())
        outcome.gaps = [self._vanished()] if self._vanished() else outcome.gaps
        outcome.stacks, outcome.seconds = self._stacks, round(time.monotonic() - self._started, 3)
        return outcome


def spawn(command: list[str], variables: Mapping[str, str], **options: Any) -> int:
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these for itself
    try:
        return os.posix_spawnp(command[0], command, variables, setsigdef=defaults, **options)
    except OSError as error:
        raise DevcheckError(f"cannot run {command[0]}: {error.strerror}") from None


def _may_become_a_rank(process: psutil.Process) -> bool:
    """A Python, or a shell's child that has yet to become one."""
    with contextlib.suppress(psutil.Error):
        return runs_python(process) or time.time() - process.create_time() < 2
    return False
