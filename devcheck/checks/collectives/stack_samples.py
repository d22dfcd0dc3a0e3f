"""What stack samples alone suggest about a job. Without records, nothing here is proved."""

from collections.abc import Iterator

from ...model.scripts import Scripts
from ...model.stack_samples import StackSample
from ...model.views import JobView
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, job_check
from ..stalls.stalls import MOST_STACKS, STALL
from .deadlocks import DEADLOCK
from .mismatches import COLLECTIVE_MISMATCH
from .missing import skipped_finding
from .sides import Side, most_suspicious

NO_PROOF = "this is evidence, not proof: it rests on stacks that did not move for a second"


@job_check(Stage.WAIT)
def still_stacks(view: JobView) -> Iterator[Finding]:
    sampled = view.job.outside.stacks
    if sampled and (
        any(each.still and each.call for each in sampled.values()) or all(each.still for each in sampled.values())
    ):
        yield _finding(sampled, view.scripts, view.job.outside.sees_all_ranks)


def _finding(sampled: dict[int, StackSample], scripts: Scripts, whole_job: bool) -> Finding:
    folded = wording.fold(sampled, lambda sample: sample)
    sides = [Side(ranks, call) for ranks, each in folded if each.still and (call := each.call)]
    operations = {side.call.signature.operation for side in sides}
    # Backward may be a long computation, and one collective on every rank may be a slow one.
    all_wait = whole_job and len(sides) == len(folded) and any(not side.call.call_site.purpose for side in sides)
    # Several ranks in a collective on a named group may be all of its members, and it may only be slow.
    all_wait = all_wait and not any(len(ranks) > 1 and each.names_group for ranks, each in folded)
    if all_wait and operations & {"send", "recv"} and operations != {"send", "recv"}:
        return _stacks(DEADLOCK, "every rank waits, and no send meets its receive", folded, scripts)
    if (
        all_wait
        and len(operations) > 1
        and not operations & {"send", "recv"}
        or (all_wait and len(sides) > 1 and _apart(sides))
    ):
        if sides[0].frames == sides[1].frames:
            return _stacks(COLLECTIVE_MISMATCH, "the ranks wait in different collectives", folded, scripts)
        extra = most_suspicious(sides)
        return skipped_finding(extra, [side for side in sides if side is not extra], [NO_PROOF], scripts)
    summary = ", ".join(f"{wording.do(side.ranks, 'wait')} in {wording.activity(side.call)}" for side in sides[-2:])
    summary = summary or "no rank moves"
    others = set(sampled).difference(*(side.ranks for side in sides))
    summary += f", and {wording.do(others, 'are')} in no collective" if others and sides else ""
    return _stacks(STALL, summary, folded, scripts)


def _apart(sides: list[Side]) -> bool:
    return len({(side.call.call_site.metric, side.call.call_site.purpose) for side in sides}) > 1


def _stacks(code: Code, summary: str, folded: list[tuple[list[int], StackSample]], scripts: Scripts) -> Finding:
    sites = []
    for ranks, sample in sorted(folded, key=lambda side: side[1].call is not None)[:MOST_STACKS]:
        label = f"waits in {wording.activity(sample.call)}" if sample.call else "stands still"
        sites.append(scripts.site(ranks, sample.users, label if sample.still else "is running"))
    outside = [rank for ranks, sample in folded if sample.call is None for rank in ranks]
    blamed = outside if any(sample.call for _, sample in folded) else []
    return code(
        summary,
        "run it again under `devcheck watch`, which sees each collective",
        sites,
        [NO_PROOF],
        blamed=blamed,
    )
