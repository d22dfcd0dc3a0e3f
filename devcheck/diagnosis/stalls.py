"""`stall`: ranks have waited long, and nothing proves that they wait for ever."""

from msgspec.structs import replace

from . import wording
from .findings import Finding, finding
from .job import Job
from .records import Stack
from .seats import holder
from .source import Sources
from .waiting import need
from .world import Operation, Process

MOST_STACKS = 8


def awaited(process: Process) -> Operation | None:
    """The operation that a process waits for now."""
    state = process.now
    if state is None:
        return None
    operations = process.operations_of([*state.queued, *(ticket for wait in state.waits for ticket in wait.tickets)])
    incomplete = (
        next((each for each in operations if each.line.absent(each.position)), None) if len(operations) > 1 else None
    )
    return incomplete or (operations[-1] if operations and state.waits else None)


def stall_finding(job: Job, after_s: float, silent: set[Process], sources: Sources) -> Finding | None:
    long_waits = [each for each in job.processes if each.now and each.now.still_s >= after_s and each not in silent]
    waiting = {process: operation for process in long_waits if (operation := awaited(process))}
    if not waiting:
        return None
    first = next(iter(waiting.values()))
    same = [each.rank for each in waiting.values() if (each.line, each.position) == (first.line, first.position)]
    needed = need(first).ranks
    summary = f"{wording.do(same, 'have')} waited over {after_s:g} s in {_activity(first)}"
    summary += f" for {wording.ranks(needed)}" if needed else ""
    help = "the job runs on; if it should not be this slow, look at what the ranks that are not waiting do"
    help = help if first.line.group.world.joined else _about_unstarted(job) or help
    return _with_stacks(summary, help, list(first.line.group.world.ranks.values()), silent, sources)


def timeout_finding(job: Job, timeout_s: float, silent: set[Process], sources: Sources) -> Finding:
    alive = [each for each in job.processes if each.runs_torch and not each.is_over and not each.is_launcher]
    summary = f"the job was still running after {timeout_s:g} s, and nothing proves that it was stuck"
    help = _about_unstarted(job) or "raise the timeout, or look at what the ranks that are not waiting do"
    shown = [each for each in alive if each.seat is not None] or alive
    return replace(_with_stacks(summary, help, shown, silent, sources), severity="error")


def _about_unstarted(job: Job) -> str:
    """It is no proof of a hang, as another command may still start them."""
    waiting = [each for each in job.worlds if not each.joined and not all(rank.is_over for rank in each.ranks.values())]
    if len({each.place for each in waiting}) > 1 and len({each.size for each in waiting}) == 1:
        places = " and ".join(f"{each.place[0]} for {wording.ranks(each.ranks)}" for each in waiting[:2])
        return f"give every rank the same meeting place: it is {places}"
    for world in waiting:
        if unstarted := [rank for rank in range(world.size) if holder(job, world, rank) is None]:
            missing = f"this command has not started {wording.ranks(unstarted)} of `world_size={world.size}`"
            return f"{missing}: start every rank, with one address and port, or lower `world_size`"
    return ""


def _activity(operation: Operation) -> str:
    return wording.activity(operation.call, operation.line.group) if operation.call else "a collective"


def _with_stacks(summary: str, help: str, processes: list[Process], silent: set[Process], sources: Sources) -> Finding:
    places = {process.seat or 0: _place(process, process in silent) for process in processes}
    # The ranks that keep the others waiting come first.
    folded = sorted(wording.fold(places, lambda place: place), key=lambda side: side[1][1].startswith("waits"))
    notes = [f"{len(folded) - MOST_STACKS} more stacks are not shown"] if len(folded) > MOST_STACKS else []
    return finding(
        "stall", summary, help, [sources.site(ranks, *place) for ranks, place in folded[:MOST_STACKS]], notes
    )


def _place(process: Process, is_silent: bool) -> tuple[Stack, str]:
    state = process.state
    if process.is_over or state is None:
        return (), "has exited" if process.is_over else "has not reported yet"
    if is_silent:
        return state.frames, "was last seen here; it is stopped, or holds the GIL"
    if operation := awaited(process):
        return state.frames, f"waits in {_activity(operation)}"
    deeper = state.innermost and state.innermost not in state.frames[:1]
    return state.frames, f"is in `{state.innermost.function}()`" if state.innermost and deeper else "is here"
