"""The backend's timeout: which wait it has ended, and who was late for that."""

import signal
from typing import NamedTuple

from ..job import Job
from ..ranks import process_of
from ..waits.delays import Awaited, Delay, Delays, Place, late_ranks, timeout_of
from ..world import Collective, Operation, Process, World
from .deaths import Death
from .transport import is_transport_error


class Expiry(NamedTuple):
    delay: Delay
    fallout: set[Process]  # whose deaths follow from it


def expiry(job: Job, world: World, deaths: list[Death]) -> Expiry | None:
    """The timeout that has ended this job, if one has."""
    delay = _raised(job, world, deaths) or _aborted(world, deaths)
    if delay is None:
        return None
    # A rank's own error after the timeout is still reported, behind it.
    return Expiry(delay, {each.process for each in deaths if each.process not in delay.ended and not _is_own(each)})


def _is_own(death: Death) -> bool:
    return death.failure is not None and not death.is_transport_error


def _raised(job: Job, world: World, deaths: list[Death]) -> Delay | None:
    """gloo raises in the thread that waits. So does NCCL while it connects, or when it is told to block."""
    waiters = [each.process for each in deaths if each.process.trouble.timed_out and each.process.trouble.failed]
    waiters = [each for each in waiters if each.ending.crash is None or is_transport_error(each.ending.crash.failure)]
    for process in sorted(waiters, key=lambda each: each.trouble.raised_at or 0):
        if known := next(
            filter(None, (world.kept(Delays).get(each.collective) for each in process.trouble.failed)), None
        ):
            return known
    if not waiters:
        return None
    ended = {
        each.process
        for each in deaths
        if each.time < (waiters[0].trouble.raised_at or 0) and each.process.node == waiters[0].node
    }
    return _unseen_delay(job, world, waiters, ended)


def _unseen_delay(job: Job, world: World, waiters: list[Process], ended: set[Process]) -> Delay:
    """Nobody saw the waits: they were short, or the records were merged afterwards, or come from logs and dumps."""
    parts: dict[Collective, list[Operation]] = {}
    for operation in (each for process in waiters for each in process.trouble.failed):
        parts.setdefault(operation.collective, []).append(operation)
    failed = {each.rank for each in waiters}

    def late_for(collective: Collective) -> list[int]:
        absent = (rank for rank in collective.sequence.absent(collective.position) if rank not in failed)
        return [rank for rank in absent if (each := process_of(job, world, rank)) and not each.ending.exit]

    def clarity(collective: Collective) -> tuple[int, ...]:
        sequence, position = collective
        absent, is_completed = sequence.absent(position), position in sequence.completed
        has_all = len(parts[collective]) == len(sequence.members) and not sequence.group.has_others
        return len(late_for(collective)), is_completed and not absent, has_all, bool(absent)

    telling = parts[max(parts, key=clarity)]
    wait = Awaited(telling[0], 0, timeout_of(telling[0]), timeout_of(telling[0]))
    late = [rank for collective in parts for rank in late_for(collective)] or late_ranks(job, wait)
    places = {rank: _last_seen(process_of(job, world, rank)) for rank in late}
    unfinished = [each.rank for collective in parts if clarity(collective)[1] for each in parts[collective]]
    return Delay(wait, [each.rank for each in telling], places, {}, ended, unfinished)


def _last_seen(process: Process | None) -> Place:
    """By now it may have been killed, which `place_of` would say."""
    return Place("last-seen", process.state.frames) if process and process.state else Place("unreported")


def _aborted(world: World, deaths: list[Death]) -> Delay | None:
    """NCCL's watchdog aborts the process, up to a minute after the timeout. Only a parent learns of the signal."""
    if any(each.failure is None and each.status in (-signal.SIGABRT, None) for each in deaths):
        return next(
            (each for each in world.kept(Delays).values() if each.is_due and each.wait.operation.sequence.on_stream),
            None,
        )
    return None
