"""When a job is stopped: for a proof once its work is saved, at its timeout, or on a signal."""

import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

from ..checks.outcome import Stopped
from ..model.waits.delays import awaited
from ..model.waits.standstills import Standstill
from ..model.world import Process, World
from ..sources.journals import Journals
from .stopping import Stopper
from .tree import Tree, send
from .unfinished import UnfinishedWork
from .watchdog import SETTLE_S, Watchdog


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
        self._plans: dict[World | None, _Plan] = {}  # None: proved on another node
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
        known = self._plans.get(world)
        if known is None and not self.stopped:
            self.proved_at = time.monotonic()
        if known is None or known.stuck != stuck:
            work = UnfinishedWork(stuck, self._journals, self._tree.processes())
            self._plans[world] = _Plan(stuck, work, known.since if known else time.monotonic(), reason)

    def carry_out(self) -> None:
        for world, plan in list(self._plans.items()):
            plan.waits_for = plan.work.describe() if time.monotonic() - plan.since < self._limits.grace_s else ""
            if not plan.waits_for and plan.work.is_flushed():
                del self._plans[world]
                self._kill(world, plan)

    def _kill(self, world: World | None, plan: _Plan) -> None:
        stuck = self._journals.living(plan.stuck.__contains__)
        started_here = (each.process for each in self._journals.local() if each.process)
        others = {
            each for each in started_here if each.world not in (None, world) and not (each.is_over or each.has_left)
        }
        if self.stopped or (world and others - plan.stuck):  # another job of the command runs on
            self._watchdog.freeze(world)
            self._stopper.kill_stuck(stuck, with_launchers=False)
            return
        self._before_kill()
        self._stopper.kill_stuck(stuck, with_launchers=True)
        self._stop(plan.reason, signal.SIGTERM)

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
