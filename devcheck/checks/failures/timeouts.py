"""`collective-timeout` and `transport-failure`: the backend has ended a wait that was not proved endless."""

import signal
from collections.abc import Iterator

from ...model.failures.deaths import Death
from ...model.scripts import Scripts, Site
from ...model.views import WorldView
from ...model.waits.delays import Delay
from ...model.world import Operation, Process, World
from .. import wording
from ..collectives.missing import MISSING_COLLECTIVE
from ..findings import Code, Finding
from ..registry import Conclusion, Stage, check

COLLECTIVE_TIMEOUT, TRANSPORT_FAILURE = Code("collective-timeout", "error"), Code("transport-failure", "error")
MOST_SITES = 6

NETWORK_HELP = "check the network between these ranks, and their GPUs; `NCCL_DEBUG=INFO` shows what NCCL uses"


@check(Stage.WAIT)
def timeouts(view: WorldView) -> Iterator[Conclusion]:
    """Unless a rank had died of something else before."""
    if view.expiry and (delay := view.expiry.delay).ended.isdisjoint(death.process for death in view.causes):
        finding = _timeout(view.world, delay, view.scripts)
        yield Conclusion(finding, collective=delay.wait.operation.collective, death=next(iter(view.deaths), None))


@check(Stage.FAILURE, supersedes=["unexplained_deaths"], last_resort=True)
def broken_connections(view: WorldView) -> Iterator[Conclusion]:
    if view.is_over and not view.world.blind and (finding := _broken(view.world, view.deaths, view.scripts)):
        yield Conclusion(finding, death=view.deaths[0])


def _timeout(world: World, delay: Delay, scripts: Scripts) -> Finding:
    operation, seconds = delay.wait.operation, delay.wait.timeout_s
    timeout = "the timeout" + f" of {seconds:g} s" * bool(seconds)
    waiting = _site(operation, delay.waiters, f"waited in {wording.operation(operation)}", scripts)
    unseen = [rank for rank in operation.sequence.members if rank not in world.ranks and rank not in delay.late]
    if delay.late:
        summary = wording.do(delay.late, f"were over {seconds:g} s late" if seconds else "were late")
        awaited = (
            f"a message with rank {operation.rank}"
            if operation.sequence.kind == "channel"
            else wording.operation(operation)
        )
        summary += f" for {awaited}, and the timeout ended the job"
        places = {rank: (place.frames, wording.place(place, past=True)) for rank, place in delay.late.items()}
        sites = [scripts.site(ranks, *place) for ranks, place in wording.fold(places, lambda place: place)[:MOST_SITES]]
        help = "make this part faster or share it among the ranks, or raise `timeout=` of the group to cover it"
        if all(place.kind == "silent" for place in delay.late.values()):
            help = "see what has stopped this rank, or which native call holds its GIL: `py-spy dump --native` shows it"
        if all(place.kind == "unreported" for place in delay.late.values()):
            help = "see that rank's last lines of output, and its node's `dmesg`"
        notes = [f"the backend's error comes from {wording.ranks(delay.waiters)}, which only waited"]
        return COLLECTIVE_TIMEOUT(summary, help, [*sites, waiting], notes, blamed=delay.late)
    if delay.unfinished:
        summary = f"{wording.ranks(delay.unfinished)} never finished what the other members did, such as "
        help = "its GPU has stopped: see the node's `dmesg` for Xid errors, and its log for a CUDA error"
        return COLLECTIVE_TIMEOUT(summary + wording.operation(operation), help, [waiting], [], blamed=delay.unfinished)
    is_named = operation.call is None or operation.call.signature.operation  # or they may have been in different ones
    if unseen or operation.sequence.absent(operation.position) or operation.sequence.group.has_others or not is_named:
        summary = f"{wording.ranks(delay.waiters)} waited in {wording.operation(operation)} until {timeout}"
        help = "give every node's `devcheck watch` the same `--out` on a shared file system, to see who was late"
        notes = [f"devcheck did not see {wording.ranks(unseen)}"] if unseen else []
        return COLLECTIVE_TIMEOUT(summary, help, [waiting], notes, blamed=[])
    summary = f"every member was in {wording.operation(operation)}, and it did not end within {timeout}"
    notes = ["a GPU that is still busy with earlier work looks the same"] * operation.sequence.on_stream
    return TRANSPORT_FAILURE(summary, NETWORK_HELP, [waiting], notes, blamed=[])


def _broken(world: World, deaths: list[Death], scripts: Scripts) -> Finding | None:
    """Connections broke, and no rank had failed before."""
    broken = [each for each in deaths if each.failure and each.is_transport_error and each.process.trouble.failed]
    if not broken or not world.is_whole:
        return None
    first = min(broken, key=lambda death: death.process.trouble.raised_at or 0)
    operation, ranks = first.process.trouble.failed[0], [each.process.assigned_rank or 0 for each in broken]
    site = _site(operation, ranks, "lost the connection", scripts)
    notes = [f"torch says {wording.headline(first.failure)}"] if first.failure else []
    others = {world.ranks[rank] for rank in operation.sequence.members if rank in world.ranks}
    gone = [each for each in others - {death.process for death in broken} if _had_gone(each, first.process)]
    if not gone:
        summary = f"the connection failed in {wording.operation(operation)}, and no rank had ended before"
        return TRANSPORT_FAILURE(summary, NETWORK_HELP, [site], notes, blamed=[])
    left = [each.assigned_rank or 0 for each in gone]
    summary = f"{wording.ranks(left)} left while {wording.do(ranks, 'were')} still in {wording.operation(operation)}"
    help = "wait for every asynchronous operation, and call `barrier()` on every rank before it exits"
    return MISSING_COLLECTIVE(summary, help, [site], notes, blamed=left)


def _had_gone(peer: Process, waiter: Process) -> bool:
    """A launcher ends the others once one has failed. Another node's clock says nothing about the order."""
    end = peer.ending.first
    is_later = end and peer.node == waiter.node and end.time > (waiter.trouble.raised_at or 0)
    return bool(peer.has_left or (end and not is_later and peer.status != -signal.SIGTERM))


def _site(operation: Operation, ranks: list[int], label: str, scripts: Scripts) -> Site:
    return scripts.site(ranks, operation.call.call_site.frames if operation.call else (), label)
