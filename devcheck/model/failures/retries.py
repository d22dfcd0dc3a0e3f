"""Failures that the command goes on from: a launcher restarts the ranks, or a parent catches them or tries again."""

from ..job import Job
from ..ranks import program_of
from ..world import Process, World


def is_restarted(job: Job, processes: list[Process]) -> bool:
    """Whether the launcher has begun another attempt, which the verdict is then about."""
    if "attempts" not in job.memo:
        by_attempt = sorted(job.processes, key=lambda each: each.attempt)
        job.memo["attempts"] = {(each.node, each.header.parent): each.attempt for each in by_attempt}
    return any(job.memo["attempts"][each.node, each.header.parent] > each.attempt for each in processes)


def is_caught(job: Job, failed: Process, time: float) -> bool:
    """Whether the failure was raised in an ancestor, which has not failed in its turn."""
    told = (
        each for each in job.ancestors(failed) if each.ending.relayed_at is not None and each.ending.relayed_at >= time
    )
    return any(not each.role.is_launcher and not each.ending.crash and not each.status for each in told)


def is_tried_again(job: Job, world: World, failed: Process, time: float) -> bool:
    """Whether the same program has made a new world since the failure."""
    later = (each for each in job.worlds if each is not world and each.began.get(failed.node, time) > time)
    return any(_script(job, next(iter(each.ranks.values()))) == _script(job, failed) for each in later)


def _script(job: Job, process: Process) -> str:
    """A child of `multiprocessing` runs its parent's."""
    return next(filter(None, map(program_of, [process, *job.ancestors(process)])), "")
