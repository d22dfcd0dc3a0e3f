"""Runs the checks, and puts their findings in order. It knows none of them by name."""

import pkgutil
from dataclasses import dataclass, field
from pathlib import Path

from ..discovery import modules_in
from ..model.failures.emulation import is_unemulated, limit_in
from ..model.job import Job
from ..model.views import JobView, WorldView
from ..model.waits.standstills import Standstill
from ..model.world import Process, World
from .findings import Finding
from .registry import CHECKS, Check, Conclusion, Stage

MOST_CONCLUSIONS = 10


def _in_running_order() -> list[Check]:
    """Each comes after those that supersede it."""
    for family in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if family.ispkg:
            modules_in(f"{__package__}.{family.name}")
    if unknown := {name for each in CHECKS.values() for name in each.supersedes} - CHECKS.keys():
        raise ValueError(f"no check is named {min(unknown)}")
    left, ordered = sorted(CHECKS.values(), key=lambda each: (each.is_last_resort, each.stage, each.name)), []
    while left:
        ready = next((one for one in left if not any(one.name in other.supersedes for other in left)), None)
        if ready is None:
            raise ValueError(f"checks supersede each other: {', '.join(each.name for each in left)}")
        ordered.append(ready)
        left.remove(ready)
    return ordered


_ORDER = _in_running_order()


@dataclass
class Verdict:
    conclusions: list[Conclusion] = field(default_factory=list)  # the root cause first
    standstills: dict[World, Standstill] = field(default_factory=dict)
    suspects: set[Process] = field(default_factory=set)  # stuck, if their hosts are waiting for their GPUs
    survived: list[Finding] = field(default_factory=list)  # failures that the command has gone on from


def diagnose(
    job: Job, status: int | None = None, stall_after_s: float | None = None, test: str | None = None
) -> Verdict:
    """The arguments are those of a `JobView`."""
    view = JobView(job, status, stall_after_s, test)
    found: list[tuple[Check, Conclusion]] = []
    for check in () if is_unemulated(job) else _ORDER:
        for world in view.worlds if check.is_per_world else [None]:
            if not _is_superseded(check, world.world if world else None, found):
                found += [(check, _conclusion(each, world, job)) for each in check.run(world or view)]
    places: dict[World | None, int] = {each.world: at for at, each in enumerate(view.worlds)}
    found.sort(
        key=lambda each: (max(each[0].stage, Stage.FAILURE), places.get(each[1].world, len(places)), each[0].stage)
    )
    survived = [each for _, each in found if each.excuse == "survived"]
    reported = [each for _, each in found if not each.excuse]
    if status and survived and not any(_is_error(each) and each.excuse != "survived" for _, each in found):
        reported.insert(0, survived.pop())  # the command has failed, and nothing else says why
    distinct = {(each.finding.code, each.finding.summary): each for each in reversed(reported)}
    conclusions = [each for each in reported if each in distinct.values()][:MOST_CONCLUSIONS]
    return Verdict(conclusions, view.standstills, view.suspects, [each.finding for each in survived])


def _is_error(conclusion: Conclusion) -> bool:
    return conclusion.finding.severity == "error"


def _is_superseded(check: Check, world: World | None, found: list[tuple[Check, Conclusion]]) -> bool:
    for other, conclusion in found:
        # A failure that the command has survived explains nothing outside its own world.
        applies = conclusion.world in (None, world) if world else conclusion.excuse != "survived"
        is_named = check.name in other.supersedes or check.name in conclusion.supersedes
        if applies and (is_named or (check.is_last_resort and _is_error(conclusion))):
            return True
    return False


def _conclusion(found: Finding | Conclusion, view: WorldView | None, job: Job) -> Conclusion:
    conclusion = found if isinstance(found, Conclusion) else Conclusion(found)
    if view:
        conclusion.world, conclusion.waits = view.world, view.unanswered if _is_error(conclusion) else {}
        if (test := view.world.scope.test) not in ("", job.setting.test):
            conclusion.finding.notes.append(f"this is in the test `{test}`")
    if death := conclusion.death:
        is_limit = job.setting.virtual and limit_in(death.failure)
        conclusion.excuse = "limit" if is_limit else "survived" if view and view.is_survived(death) else ""
    return conclusion
