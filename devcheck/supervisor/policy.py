"""When a job is stopped: for a proof once its work is saved, at its timeout, or on a signal."""

import signal
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import cast

import psutil

from ..checks.outcome import Stopped
from ..model.waits.delays import awaited
from ..model.waits.standstills import Standstill
from ..model.world import Process, World
from ..sources.journals import Journals
from ..sources.processes import Lineage, ancestors
from .stopping import Stopper
from .tree import Tree, send
from .unfinished import UnfinishedWork
from .watchdog import SETTLE_S, Watchdog

RELEASE_S = 5  # a runner that is a rank itself, and is still stuck this long after its peers were ended, is ended too


@dataclass(frozen=True)
class Limits:
    timeout_s: float | None = None
    grace_s: float = 30
    stall_after_s: float = 60
    ignored: frozenset[str] = frozenset()
    virtual_gpus: int | None = None
    stop_after_s: float | None = None
    steps: int | None = None  # of an optimizer, after which the job is ended


@dataclass
class _Plan:
    """Stuck ranks that are about to be killed."""

    stuck: set[Process]
    work: UnfinishedWork
    since: float
    reason: Stopped
    waits_for: str = ""


class StopPolicy:
    def __init__(
        self, limits: Limits, tree: Tree, journals: Journals, watchdog: Watchdog, before_kill: Callable[[], None]
    ) -> None:
        self._limits, self._tree, self._journals, self._watchdog = limits, tree, journals, watchdog
        self._before_kill, self._stopper = before_kill, Stopper(tree, journals, limits.grace_s)
        self._stepped_at = 0.0
        self.ended: dict[World | None, float] = {}  # worlds whose ranks were killed while the command went on, and when
        self._plans: dict[World | None, _Plan] = {}  # None: proved on another node
        self._killed: set[Process] = set()
        self.stopped: Stopped = ""
        self.proved_at: float | None = None  # when the latest stop for a proof was decided

    @property
    def is_stopping(self) -> bool:
        return bool(self.stopped or self._plans)

    @property
    def waits_for(self) -> str:
        """The work that holds up a stop."""
        return next(filter(None, (plan.waits_for for plan in self._plans.values())), "")

    def end_worlds(self, proved: Mapping[World, Standstill]) -> None:
        """Called with each verdict."""
        for world, standstill in proved.items():
            self._plan(world, standstill.processes, "stop-after" if standstill.undoable else "proof")
        # The work that a stop was waiting for may have undone the wait.
        self._plans = {world: plan for world, plan in self._plans.items() if world is None or world in proved}

    def end_waiting_ranks(self) -> None:
        """Another node has proved the job stuck."""
        self._plan(None, {each for each in self._journals.job.processes if awaited(each)}, "proof")

    def _plan(self, world: World | None, stuck: set[Process], reason: Stopped) -> None:
        if self.stopped and stuck <= self._killed:  # a large process takes a while to die
            return
        known = self._plans.get(world)
        if known is None and not self.stopped:
            self.proved_at = time.monotonic()
        if known is None or known.stuck != stuck:
            work = UnfinishedWork(stuck, self._journals, self._tree.processes())
            self._plans[world] = _Plan(stuck, work, known.since if known else time.monotonic(), reason)

    def carry_out(self) -> None:
        for world, plan in list(self._plans.items()):
            has_grace = time.monotonic() - plan.since < self._limits.grace_s
            plan.waits_for = plan.work.describe() if has_grace else ""
            if not plan.waits_for and plan.work.is_flushed(has_grace):
                del self._plans[world]
                self._kill(world, plan)

    def _kill(self, world: World | None, plan: _Plan) -> None:
        stuck, self._killed = self._journals.living(plan.stuck.__contains__), plan.stuck
        started_here = (each.process for each in self._journals.local() if each.process)
        others = {
            each for each in started_here if each.world not in (None, world) and not (each.is_over or each.has_left)
        }
        is_new, now = world not in self.ended, time.monotonic()
        # Ranks that were killed a moment ago no longer show who started them.
        may_go_on = world and (not is_new or others - plan.stuck or self._has_owner(world, stuck))
        if self.stopped or (may_go_on and now < self.ended.setdefault(world, now) + RELEASE_S):
            self._watchdog.freeze(world)
            runners = self._runners(world.ranks.values() if world else ())
            for runner in runners if is_new else ():
                self._journals.release(runner)
            spared = self._journals.living(runners.__contains__)
            self._stopper.kill_stuck(stuck - spared, with_launchers=False)
            if is_new and not self.stopped:
                self._stopper.end_ranks(self._journals.living(lambda each: each.world is world) - stuck - spared)
                self._journals.job.notices["devcheck ended the stuck job's ranks, and let the command go on"] = None
            return
        self._before_kill()
        self._stopper.kill_stuck(stuck, with_launchers=True)
        self._stop(plan.reason, signal.SIGTERM)

    def _runners(self, ranks: Iterable[Process]) -> set[Process]:
        """Among these and their ancestors."""
        runners = {each: handle for each, handle in self._journals.handles.items() if each.role.is_runner}
        handles = self._journals.living(set(ranks).__contains__) if runners else set()
        above = handles.union(*map(ancestors, handles))
        return {each for each, handle in runners.items() if handle in above}

    def _has_owner(self, world: World, stuck: set[psutil.Process]) -> bool:
        """A test runner, a kernel or a sweep, which learns that the ranks have died and may have more to do."""
        ranks = set(world.ranks.values())
        if self._runners(ranks) or any(each.role.spawn_index is not None for each in ranks):
            return True
        # A parent that is not waiting for a rank's exit, but on a queue say, would never learn of it.
        job, pids = self._journals.job, {each.pid for each in ranks}
        joining = {each.pid for each in job.processes if each.now and each.now.joining in pids}
        parents = {each.header.parent for each in ranks if each.role.is_child} - joining
        of_the_job = self._journals.living(lambda each: each.role.is_launcher or each in ranks or each.pid in parents)
        everyone = self._tree.processes()
        owners = (each for each in everyone if each.pid in self._tree.roots and each not in of_the_job)
        return world.is_whole and bool(Lineage(everyone).below(owners) & stuck)

    def time_out(self) -> None:
        self._stop("timeout", signal.SIGTERM)

    def end_after_steps(self) -> None:
        """Once every rank has taken them. Without any grace all go at once, so that none prints the others' deaths."""
        job = self._journals.job
        done = [each for each in job.processes if each.ending.has_last_step]
        ranks = {each for process in done if process.world for each in process.world.ranks.values()}
        if not done or self.stopped or not all(each.ending.has_last_step or each.status == 0 for each in ranks):
            return
        self._stepped_at = self._stepped_at or time.monotonic()
        if self._watchdog.is_pending and time.monotonic() - self._stepped_at < 2 * SETTLE_S:  # on the last step
            return
        if not self._limits.grace_s:
            send(self._tree.processes(), signal.SIGSTOP)
            send(self._tree.processes(), signal.SIGKILL)
        self._stop("steps", signal.SIGTERM)

    def interrupt(self, number: signal.Signals, by_group: bool) -> None:
        """`by_group`: every process in devcheck's group has had the signal already."""
        if not self.stopped:
            self._stop(cast(Stopped, number.name), number, by_group)
        elif number == signal.SIGINT:  # the user will not wait for the grace to pass
            self.stopped = "SIGINT"
            self._stopper.kill_now()
        elif self.stopped == "timeout":  # so that `run` does not go on to its next job
            self.stopped = "SIGTERM"

    def _stop(self, reason: Stopped, number: int, by_group: bool = False) -> None:
        self._watchdog.freeze()
        self.stopped = reason
        self._stopper.ask_to_end(number, through_launchers=reason not in ("proof", "stop-after"), by_group=by_group)

    def poll(self) -> None:
        """Sends the signals that were held back, and kills what has outlasted the grace."""
        self._stopper.poll()
