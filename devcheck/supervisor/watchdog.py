"""Turns one verdict after another into findings that hold, and into proofs that a job cannot go on."""

import dataclasses
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from ..checks.findings import Finding
from ..checks.gaps import limit_met
from ..checks.registry import Conclusion
from ..checks.stalls.stalls import STALL, deadline_finding
from ..checks.verdict import diagnose
from ..model.job import Job
from ..model.waits.standstills import Standstill
from ..model.world import Process, World

# Files are read one after another, so one reading is no picture of a single moment. A standstill counts once
# each of its processes has confirmed it anew, and any other finding once it has outlasted the records in flight.
CONFIRMING_BEATS = 3
SETTLE_S = 0.2
UNDOABLE_SETTLE_S = 1.3  # such a standstill is then reported within 2 s of its start
ENDING_S = 5  # for gloo to notice that a peer has exited, and for a parent that one has failed
CATCHING_S = 3  # for `mp.spawn` to raise a rank's error in its parent, which may catch it
SUSPECT_S = 0.5  # for the native stacks of new suspects to come in
SILENT_S, SILENT_ELSEWHERE_S = 2, 4  # a process that waits for nothing reports once a second


class Listener(Protocol):
    def found(self, finding: Finding) -> None: ...
    def withdrawn(self, finding: Finding) -> None: ...
    def say(self, message: str) -> None: ...


@dataclass
class _Confirmation:
    picture: object
    since: float
    beats: dict[Process, list[int]] = field(default_factory=dict)  # the first three that were read

    def is_renewed(self, process: Process, beat: int) -> bool:
        """Another node's next state may be as old as the first. The one after that is newer."""
        seen = self.beats.setdefault(process, [beat])
        seen += [beat] * (beat != seen[-1] and len(seen) < 3)
        return beat >= seen[0] + CONFIRMING_BEATS and (len(seen) == 3 or not process.node)


def identity(finding: Finding) -> Hashable:
    """The same while more ranks join a finding, or a stalled rank moves."""
    return finding.code, *((site.file, site.line) for site in finding.sites[:1] if finding.code != STALL.name)


def _runs_on(finding: Finding) -> str:
    return f"lets the job run on, because {finding.way_out}"


class Watchdog:
    def __init__(self, job: Job, stall_after_s: float, ignored: frozenset[str], stop_after_s: float | None) -> None:
        self.job, self.stall_after_s, self.ignored = job, stall_after_s, ignored
        self._stop_after_s = math.inf if stop_after_s is None else stop_after_s
        self.survived: list[Finding] = []
        self.conclusions: list[Conclusion] = []
        self.standstills: dict[World, Standstill] = {}  # confirmed ones
        self.is_pending = False
        self.suspects: set[Process] = set()
        self._suspected_at = 0.0
        self._frozen: list[Conclusion] = []
        self._frozen_worlds: set[World] = set()
        self._all_frozen = False
        self._confirmations: dict[World, _Confirmation] = {}
        self._first_seen: dict[Hashable, float] = {}
        self._beats: dict[Process, tuple[int, float]] = {}
        self._announced: dict[Hashable, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return [conclusion.finding for conclusion in self.conclusions]

    def review(self, status: int | None) -> dict[World, Standstill]:
        """Returns the worlds that are proved unable to go on. `status` is the command's, once it is over."""
        now = time.monotonic()
        self._notice_silence(now)
        verdict = diagnose(self.job, status, self.stall_after_s)
        if verdict.suspects != self.suspects:
            self.suspects, self._suspected_at = verdict.suspects, now
        self._confirm(verdict.standstills, now)
        proved = {world: each for world, each in self.standstills.items() if self._is_final(world, each, now)}
        if self._all_frozen:
            return proved
        self.survived = verdict.survived
        fresh = [each for each in verdict.conclusions if each.world not in self._frozen_worlds]
        fresh = [each for each in fresh if each.finding.code not in self.ignored]
        self._first_seen = {key: self._first_seen.get(key, now) for key in (identity(each.finding) for each in fresh)}
        holding = [each for each in fresh if status is not None or each.world in proved or self._holds(each, now)]
        self.is_pending = len(holding) < len(fresh) or len(self.standstills) < len(verdict.standstills)
        self.is_pending |= bool(self.suspects) and now - self._suspected_at < SUSPECT_S
        self.conclusions = self._frozen + [self._with_way_out(each, each.world in proved) for each in holding]
        if any(each.world in self.standstills for each in holding):  # which says more than a note on its length
            self.conclusions = [each for each in self.conclusions if each.finding.severity != "note"]
        explained = {each.world for each in self.conclusions if each.finding.severity == "error"}
        return {world: standstill for world, standstill in proved.items() if world in explained or limit_met(self.job)}

    def _confirm(self, standstills: dict[World, Standstill], now: float) -> None:
        confirmations, self.standstills = {}, {}
        for world, standstill in standstills.items():
            states = {each: each.state for each in standstill.processes if each.state}
            awaited = {each: [wait.operation for wait in waits] for each, waits in standstill.stuck_waits.items()}
            picture = ({each: each.operations for each in states}, awaited)
            confirmation = self._confirmations.get(world)
            if confirmation is None or confirmation.picture != picture:
                confirmation = _Confirmation(picture, now)
            confirmations[world] = confirmation
            renewed = [confirmation.is_renewed(each, state.beat) for each, state in states.items()]
            settle_s = min(UNDOABLE_SETTLE_S, self._stop_after_s) * bool(standstill.undoable or standstill.may_end_soon)
            if all(renewed) and now - confirmation.since >= settle_s:
                self.standstills[world] = standstill
        self._confirmations = confirmations

    def _is_final(self, world: World, standstill: Standstill, now: float) -> bool:
        patience_s = math.inf if standstill.undoable else ENDING_S * bool(standstill.may_end_soon)
        return now - self._confirmations[world].since >= min(patience_s, self._stop_after_s)

    def _holds(self, conclusion: Conclusion, now: float) -> bool:
        key = identity(conclusion.finding)
        if key in self._announced or conclusion.finding.severity == "note":
            return True
        if conclusion.rests_on_waits and conclusion.world in self.standstills:
            return True
        may_be_caught = conclusion.death and conclusion.death.process.role.spawn_index is not None
        settle_s = CATCHING_S if may_be_caught else SETTLE_S
        return not conclusion.rests_on_waits and now - self._first_seen[key] >= settle_s

    def _with_way_out(self, conclusion: Conclusion, is_final: bool) -> Conclusion:
        standstill = self.standstills.get(conclusion.world) if conclusion.world else None
        if standstill and standstill.undoable and is_final:
            conclusion.finding.notes.append(f"`--stop-after` ends this wait, although {standstill.undoable}")
        elif standstill and not is_final:
            conclusion.finding.way_out = standstill.undoable or standstill.may_end_soon
            advice = "; `--stop-after S` would end it" * (self._stop_after_s == math.inf and bool(standstill.undoable))
            conclusion.finding.notes.append(f"devcheck {_runs_on(conclusion.finding)}{advice}")
        return conclusion

    def _notice_silence(self, now: float) -> None:
        for process in self.job.processes:
            if process.role.runs_torch and not process.is_over:
                latest = process.state.beat if process.state else 0
                beat, heard_at = self._beats.get(process, (-1, now))
                self._beats[process] = (latest, heard_at if beat == latest else now)
                silent_s = now - self._beats[process][1]
                process.silent_s = silent_s if silent_s > (SILENT_ELSEWHERE_S if process.node else SILENT_S) else 0

    def freeze(self, world: World | None = None) -> None:
        """What follows is devcheck's or the user's doing, and says nothing about the job."""
        if world is None:
            self._all_frozen = True
        else:
            self._frozen_worlds.add(world)
            self._frozen = [each for each in self.conclusions if each.world in self._frozen_worlds]

    def forget(self) -> None:
        """The worlds that were frozen have been reported, and taken out of the job."""
        self._frozen, self._frozen_worlds, self._beats = [], self._frozen_worlds & set(self.job.worlds), {}

    def adopt(self, findings: list[Finding], is_over: bool) -> None:
        """Report what a node that sees the whole job has found. Of its own this one keeps what that cannot know."""
        if self._all_frozen:
            return
        theirs = {identity(each) for each in findings}
        may_be_unheard = is_over and not any(each.severity == "error" for each in findings)
        kept = [
            each
            for each in self.conclusions
            if identity(each.finding) not in theirs
            if (each.world and each.world.is_whole) or (may_be_unheard and each.finding.severity == "error")
        ]
        findings = [each for each in findings if each.code not in self.ignored]
        own = {identity(each.finding): each for each in self.conclusions}
        adopted = [dataclasses.replace(own.get(identity(each), Conclusion(each)), finding=each) for each in findings]
        self.conclusions = sorted(adopted + kept, key=lambda each: each.finding.severity != "error")

    def time_out(self, timeout_s: float) -> None:
        stall = deadline_finding(self.job, timeout_s)
        errors = [each for each in self.conclusions if each.finding.severity == "error"]
        warnings = [each for each in self.conclusions if each.finding.severity == "warning"]
        self.conclusions = [*errors, Conclusion(stall), *warnings]
        self._announced.pop(identity(stall), None)
        self.freeze()

    def announce(self, listener: Listener) -> bool:
        """Tell what has changed since the last time, and whether anything has."""
        current = {identity(finding): finding for finding in reversed(self.findings)}
        changed = current.keys() != self._announced.keys()
        for key in self._announced.keys() - current.keys():
            listener.withdrawn(self._announced[key])
        for key, finding in reversed(current.items()):
            if key not in self._announced:
                listener.found(finding)
            elif finding.way_out and not self._announced[key].way_out:
                listener.say(_runs_on(finding))  # a mismatch is known before the ranks are seen to be stuck in it
        self._announced = current
        return changed
