"""From the collective in which the ranks visibly fail back to the one at which they first parted."""

from collections.abc import Iterator

from ...model.job import Job
from ...model.matching import same_place
from ...model.sequences import WINDOW
from ...model.views import WorldView
from ...model.world import Collective, OpSequence
from ...protocol.values import CallSite
from .. import wording
from ..findings import Finding
from ..registry import Conclusion, Stage, check
from .mismatches import mismatch_finding
from .missing import abandoned_finding, skipped_finding
from .sides import Side, in_opposite_arms, most_suspicious, own_branches, own_tests, sides_at


@check(Stage.DISAGREEMENT, supersedes=["endless_waits", "timeouts"])
def lasting_clashes(view: WorldView) -> Iterator[Conclusion]:
    """The backend cannot complete these, or the ranks were never in step again."""
    return (divergence(view, each) for each in view.clashes if _lasts(each))


@check(Stage.DISAGREEMENT)
def clashes_passed(view: WorldView) -> Iterator[Conclusion]:
    """The job has gone on with wrong data, so these explain no later wait."""
    return (divergence(view, each) for each in view.clashes if not _lasts(each))


def _lasts(clash: Collective) -> bool:
    conflict = clash.sequence.conflict_at(clash.position)
    return clash.sequence.in_step_at < clash.position or bool(conflict and conflict.fatal)


def _first_divergence(sequence: OpSequence, position: int) -> int:
    """Different places prove nothing, so an earlier collective is blamed only with evidence that a rank slipped."""
    for drift in sequence.drifts:
        if drift < position and _slipped(sequence, drift, position):
            return drift
    start = position
    while start > max(0, position - WINDOW) and _unrelated(sides_at(sequence, start - 1)):
        start -= 1
    return start


def _unrelated(sides: list[Side]) -> bool:
    """Whether the ranks are in different operations, and not merely on two lines that call the same one."""
    operations = {(side.call.call_site.route, side.call.call_site.key, side.call.call_site.metric) for side in sides}
    by_hand = all(side.call.call_site.entry == side.call.signature.operation for side in sides)
    return len(operations) > 1 and not by_hand


def _slipped(sequence: OpSequence, drift: int, failure: int) -> Side | None:
    """The side that makes an extra call here: it makes the others' call a little later."""
    sides = sides_at(sequence, drift)
    for extra in sides:
        for other in sides:
            later = range(drift + 1, min(failure, drift + WINDOW) + 1)
            catches_up = other is not extra and _passes(sequence, extra.ranks[0], later, other.call.call_site)
            nearby = range(max(0, drift - WINDOW), drift + WINDOW)
            if catches_up and not _passes(sequence, other.ranks[0], nearby, extra.call.call_site):
                return extra
    return None


def _passes(sequence: OpSequence, rank: int, positions: range, call_site: CallSite) -> bool:
    calls = (sequence.call(rank, position) for position in positions)
    return any(call and same_place(call.call_site, call_site) for call in calls)


def divergence(view: WorldView, collective: Collective) -> Conclusion:
    """For a collective that clashes, or that some members will never join."""
    sequence, position = collective
    start = _first_divergence(sequence, position) if sequence.kind == "collective" else position
    return Conclusion(_finding(view.job, sequence, start, position), collective=Collective(sequence, start))


def _finding(job: Job, sequence: OpSequence, start: int, position: int) -> Finding:
    sides, conflict = sides_at(sequence, start), sequence.conflict_at(start)
    notes = _history(sequence, start, position, sides)
    extra = _slipped(sequence, start, max(position, start + 1)) if sequence.kind == "collective" else None
    if conflict and (sequence.kind == "channel" or _one_operation(sides, extra)):
        return mismatch_finding(sequence, start, conflict, notes, job.scripts)
    if start == position and not conflict:
        return abandoned_finding(job, sides, Collective(sequence, position), notes, job.scripts)
    extra = extra or most_suspicious(sides)
    return skipped_finding(extra, [side for side in sides if side != extra], notes, job.scripts)


def _one_operation(sides: list[Side], extra: Side | None) -> bool:
    """Whether the ranks mean to do the same thing, and no rank has skipped it and gone on."""
    first = sides[0]
    for other in sides[1:]:
        if in_opposite_arms(first, other):
            continue
        call_sites = first.call.call_site, other.call.call_site
        own = own_branches(first, call_sites[1:]), own_branches(other, call_sites[:1])
        same_line = first.frames[:1] == other.frames[:1] and call_sites[0].entry == call_sites[1].entry
        same_call = same_line and not call_sites[0].runs_loop and call_sites[0].purpose == call_sites[1].purpose
        if same_call and not any(own):
            continue
        if all(call_site.key for call_site in call_sites) or all(call_site.metric for call_site in call_sites):
            is_skipped = bool(own_tests(first, call_sites[1])) != bool(own_tests(other, call_sites[0]))
        else:
            is_skipped = any(own) or call_sites[0].route != call_sites[1].route
        if extra or is_skipped:
            return False
    return True


def _history(sequence: OpSequence, start: int, position: int, sides: list[Side]) -> list[str]:
    if sequence.kind != "collective":
        return []
    agreed = f"the ranks agreed on {wording.count(start, 'collective')}" if start else ""
    if start == position:
        return [agreed + " before this one"] if agreed else []
    paired = f"at the {wording.ordinal(start + 1)}, unrelated calls of `{sides[0].call.signature.operation}` paired up"
    visible = f"the job visibly failed at the {wording.ordinal(position + 1)}"
    return ["; ".join(filter(None, [agreed, f"{paired}, and {visible}"]))]
