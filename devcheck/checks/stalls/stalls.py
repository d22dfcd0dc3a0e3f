"""`stall`: ranks have waited long, and nothing proves that they wait for ever."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...model.job import Job
from ...model.ranks import process_of
from ...model.scripts import Scripts, Site
from ...model.views import JobView
from ...model.waits.delays import NOTABLE_S, late_ranks, place_of, waits_in
from ...model.waits.needs import need
from ...model.world import Process
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, job_check

STALL = Code("stall", "note")
MOST_STACKS = 8


@job_check(Stage.NOTE)
def long_waits(view: JobView) -> Iterator[Finding]:
    if not view.is_final and view.stall_after_s is not None:
        yield from filter(None, [_long_wait(view.job, view.stall_after_s, view.scripts)])


def _long_wait(job: Job, after_s: float, scripts: Scripts) -> Finding | None:
    waits = [wait for world in job.worlds for wait in waits_in(world).values() if wait.waited_s >= after_s]
    if not waits:
        return _idle_finding(job, after_s, scripts)
    first = max(waits, key=lambda wait: wait.waited_s)
    operation, world = first.operation, first.operation.world
    same = [wait.operation.rank for wait in waits if wait.operation.collective == operation.collective]
    needed = need(operation).ranks
    summary = f"{wording.do(same, 'have')} waited over {after_s:g} s in {wording.operation(operation)}"
    summary += f" for {wording.ranks(needed)}" if needed else ""
    help = "the job runs on; if it should not be this slow, look at what the ranks that are not waiting do"
    help = help if world.joined else _about_unstarted(job) or help
    return _with_stacks(summary, help, list(world.ranks.values()), late_ranks(job, first), scripts)


def _idle_finding(job: Job, after_s: float, scripts: Scripts) -> Finding | None:
    """Every process stands still, and none in a collective."""
    idle_s = (max(each.silent_s, each.now.idle_s if each.now else 0) for each in _alive(job))
    if min(idle_s, default=-1) < max(after_s, NOTABLE_S) or any(map(waits_in, job.worlds)):
        return None
    shown = _shown(job)
    summary = f"{wording.do((each.assigned_rank or 0 for each in shown), 'have')} stood still for over {after_s:g} s"
    help = "the job runs on; look at what it waits for here, such as a file, a queue, a store or a DataLoader's worker"
    return _with_stacks(f"{summary}, outside any collective", help, shown, [], scripts)


def _alive(job: Job) -> list[Process]:
    return [each for each in job.processes if each.role.runs_torch and not each.is_over and not each.role.is_launcher]


def _shown(job: Job) -> list[Process]:
    alive = _alive(job)
    return [each for each in alive if each.assigned_rank is not None] or alive


def stacks(job: Job) -> list[Site]:
    """Where the ranks are now."""
    return _with_stacks("", "", _shown(job), [], job.scripts).sites


def deadline_finding(job: Job, timeout_s: float) -> Finding:
    summary = f"the job was still running after {timeout_s:g} s, and nothing proves that it was stuck"
    help = _about_unstarted(job) or "raise the timeout, or look at what the ranks that are not waiting do"
    states = [each.state for each in _alive(job) if each.state]
    steps, still_s = max((each.steps for each in states), default=0), min((each.idle_s for each in states), default=0)
    progress = f"it had stood still for {still_s:.0f} s" if still_s >= NOTABLE_S else "it was still at work"
    waits = [wait for world in job.worlds for wait in waits_in(world).values() if wait.waited_s >= NOTABLE_S]
    late = late_ranks(job, max(waits, key=lambda wait: wait.waited_s)) if waits else []
    finding = replace(_with_stacks(summary, help, _shown(job), late, job.scripts), severity="error")
    after = f", after {wording.count(steps, 'optimizer step')}" * bool(steps)
    finding.notes += [
        progress + after + "; `--steps N` ends a training without an error" * (steps > 0 and not late)
    ] * bool(states)
    return finding


def _about_unstarted(job: Job) -> str:
    """It is no proof of a hang, as another command may still start them."""
    waiting = [each for each in job.worlds if not each.joined and not all(rank.is_over for rank in each.ranks.values())]
    if any(each.is_of_helpers for each in waiting):
        unguarded = "a worker has imported your script again, as a DataLoader's does from Python 3.14 on"
        return f'{unguarded}: put its code under `if __name__ == "__main__":`'
    if len({each.place for each in waiting}) > 1 and len({each.size for each in waiting}) == 1:
        places = " and ".join(f"{each.place} for {wording.ranks(each.ranks)}" for each in waiting[:2])
        return f"give every rank the same meeting place: it is {places}"
    for world in waiting:
        if unstarted := [rank for rank in range(world.size) if process_of(job, world, rank) is None]:
            missing = f"this command has not started {wording.ranks(unstarted)} of `world_size={world.size}`"
            return f"{missing}: start every rank, with one address and port, or lower `world_size`"
    return ""


def _with_stacks(summary: str, help: str, processes: list[Process], late: list[int], scripts: Scripts) -> Finding:
    places = {process.assigned_rank or 0: place_of(process) for process in processes}
    # The ranks that keep the others waiting come first.
    folded = wording.fold(places, lambda place: (place.frames, wording.place(place)))
    folded.sort(key=lambda side: side[1].kind == "waiting")
    notes = [f"{len(folded) - MOST_STACKS} more stacks are not shown"] if len(folded) > MOST_STACKS else []
    sites = [scripts.site(ranks, place.frames, wording.place(place)) for ranks, place in folded[:MOST_STACKS]]
    return STALL(summary, help, sites, notes, blamed=late)
