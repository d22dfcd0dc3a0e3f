"""`collective-timeout` and `transport-failure`: the backend has ended a wait that was not proved endless."""

import signal
from typing import NamedTuple

from . import wording
from .crashes import Death, headline
from .delays import SILENT, Awaited, Delay, activity, late_ranks, timeout_of
from .findings import Finding, Site, finding
from .job import Job
from .records import Stack
from .seats import holder
from .source import Sources
from .transport import is_transport_error
from .world import Operation, Process, World

MOST_SITES = 6

_NETWORK_HELP = "check the network between these ranks, and their GPUs; `NCCL_DEBUG=INFO` shows what NCCL uses"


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
    waiters = [each.process for each in deaths if each.process.timed_out and each.process.failed]
    waiters = [each for each in waiters if each.crash is None or is_transport_error(each.crash.failure)]
    for process in sorted(waiters, key=lambda each: each.raised_at or 0):
        if known := next(filter(None, (world.delays.get(each[::2]) for each in process.failed)), None):
            return known
    if not waiters:
        return None
    # Nobody saw the wait: it was short, or the nodes' records were merged afterwards.
    operation = next((each for each in waiters[0].failed if each.line.absent(each.position)), waiters[0].failed[0])
    wait = Awaited(operation, 0, timeout_of(operation), timeout_of(operation))
    failed = {each.rank for each in waiters}
    late = [rank for rank in operation.line.absent(operation.position) if rank not in failed]
    late = [rank for rank in late if (each := holder(job, world, rank)) and not each.exit] or late_ranks(job, wait)
    places = {rank: _last_seen(holder(job, world, rank)) for rank in late}
    ended = {
        each.process
        for each in deaths
        if each.time < (waiters[0].raised_at or 0) and each.process.node == waiters[0].node
    }
    return Delay(wait, [each.seat or 0 for each in waiters], places, {}, ended)


def _last_seen(process: Process | None) -> tuple[Stack, str]:
    return (process.state.frames, "was last seen here") if process and process.state else ((), "had not reported")


def _aborted(world: World, deaths: list[Death]) -> Delay | None:
    """NCCL's watchdog aborts the process, up to a minute after the timeout. Only a parent learns of the signal."""
    if any(each.failure is None and each.status in (-signal.SIGABRT, None) for each in deaths):
        return next(
            (each for each in world.delays.values() if each.is_due and each.wait.operation.line.on_stream), None
        )
    return None


def timeout_finding(world: World, delay: Delay, sources: Sources) -> Finding:
    operation, limit = delay.wait.operation, f"{delay.wait.timeout_s:g} s"
    waiting = _site(operation, delay.waiters, f"waited in {activity(operation)}", sources)
    unseen = [rank for rank in operation.line.members if rank not in world.ranks and rank not in delay.late]
    if delay.late:
        summary = f"{wording.do(delay.late, 'were')} over {limit} late"
        awaited = f"a message with rank {operation.rank}" if operation.line.kind == "channel" else activity(operation)
        summary += f" for {awaited}, and the timeout ended the job"
        places = wording.fold(delay.late, lambda place: place)[:MOST_SITES]
        sites = [sources.site(ranks, frames, _in_the_past(label)) for ranks, (frames, label) in places]
        help = "make this part faster or share it among the ranks, or raise `timeout=` of the group to cover it"
        if all(label == SILENT for _, label in delay.late.values()):
            help = "see what has stopped this rank, or which native call holds its GIL: `py-spy dump --native` shows it"
        notes = [f"the backend's error comes from {wording.ranks(delay.waiters)}, which only waited"]
        return finding("collective-timeout", summary, help, [*sites, waiting], notes, blamed=delay.late)
    if unseen or operation.line.absent(operation.position):
        summary = f"{wording.ranks(delay.waiters)} waited in {activity(operation)} until the timeout of {limit}"
        help = "give every node's `devcheck watch` the same `--out` on a shared file system, to see who was late"
        notes = [f"devcheck did not see {wording.ranks(unseen)}"] if unseen else []
        return finding("collective-timeout", summary, help, [waiting], notes, blamed=[])
    summary = f"every member was in {activity(operation)}, and it did not end within the timeout of {limit}"
    notes = ["a GPU that is still busy with earlier work looks the same"] * operation.line.on_stream
    return finding("transport-failure", summary, _NETWORK_HELP, [waiting], notes, blamed=[])


def _in_the_past(label: str) -> str:
    return label.replace("is ", "was ", 1) if label.startswith("is ") else label.replace("has ", "had ", 1)


def transport_finding(world: World, deaths: list[Death], sources: Sources) -> Finding | None:
    """Connections broke, and no rank had failed before."""
    broken = [each for each in deaths if each.failure and each.is_transport_error and each.process.failed]
    if not broken or not world.is_whole:
        return None
    first = min(broken, key=lambda death: death.process.raised_at or 0)
    operation, ranks = first.process.failed[0], [each.process.seat or 0 for each in broken]
    site = _site(operation, ranks, "lost the connection", sources)
    notes = [f"torch says {headline(first.failure)}"] if first.failure else []
    others = {world.ranks[rank] for rank in operation.line.members if rank in world.ranks}
    gone = [each for each in others - {death.process for death in broken} if _had_gone(each, first.process)]
    if not gone:
        summary = f"the connection failed in {activity(operation)}, and no rank had ended before"
        return finding("transport-failure", summary, _NETWORK_HELP, [site], notes, blamed=[])
    left = [each.seat or 0 for each in gone]
    summary = f"{wording.ranks(left)} left while {wording.do(ranks, 'were')} still in {activity(operation)}"
    help = "wait for every asynchronous operation, and call `barrier()` on every rank before it exits"
    return finding("missing-collective", summary, help, [site], notes, blamed=left)


def _had_gone(peer: Process, waiter: Process) -> bool:
    """A launcher ends the others once one has failed. Another node's clock says nothing about the order."""
    end = peer.crash or peer.exit or peer.end
    is_later = end and peer.node == waiter.node and end.time > (waiter.raised_at or 0)
    return bool(peer.left or (end and not is_later and peer.status != -signal.SIGTERM))


def _site(operation: Operation, ranks: list[int], label: str, sources: Sources) -> Site:
    return sources.site(ranks, operation.call.spot.frames if operation.call else (), label)
