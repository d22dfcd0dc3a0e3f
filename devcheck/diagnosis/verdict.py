"""Puts the families together: one conclusion for each cause, the root cause first."""

import math
from dataclasses import dataclass, field

from . import delays, wording
from .contexts import stray_contexts
from .crashes import Death, crash_finding, death_of
from .deadlocks import cycle_finding, find_cycle
from .divergence import divergence_finding, first_divergence
from .emulation import limit_met
from .findings import Finding
from .job import Job, loosely_matched
from .lines import Line
from .membership import membership_finding
from .needs import has_gone, need, role
from .placement import placement_finding
from .proof import Block
from .seats import holder
from .silent import silent_findings
from .source import Sources
from .timeouts import expiry, timeout_finding, transport_finding
from .transport import is_transport_error
from .waiting import Standstill, standstills
from .world import Operation, Process, World

MOST_CONCLUSIONS = 10
UNWINDING_ROWS = 8  # a rank that has issued more than this under one exception has handled it


@dataclass
class Conclusion:
    finding: Finding
    world: World | None = None
    row: tuple[Line, int] | None = None  # the first divergence
    held: dict[int, Block] = field(default_factory=dict)  # the waits that never ended, by rank
    rests_on_waits: bool = False  # it holds only for as long as the world's standstill does


@dataclass
class Verdict:
    conclusions: list[Conclusion] = field(default_factory=list)
    standstills: dict[World, Standstill] = field(default_factory=dict)
    suspects: set[Process] = field(default_factory=set)  # stuck, if their hosts are waiting for their GPUs


def diagnose(job: Job, sources: Sources, status: int | None = None) -> Verdict:
    """`status` is the command's, once it has ended."""
    job.check()
    verdict = Verdict([], *standstills(job, sources))
    if limit_met(job):  # whatever follows is its fallout
        return verdict
    claimed: set[Process] = set()
    for world in job.worlds:
        seated = [process for rank in range(world.size) if (process := holder(job, world, rank))]
        claimed.update(seated)
        if not _restarted(job, seated):
            verdict.conclusions += _of_world(job, world, seated, verdict.standstills.get(world), sources, status)
    if status and not verdict.conclusions:
        verdict.conclusions = _of_loners(job, claimed, sources)
    final = status is not None
    if all(each.finding.code != "duplicate-device" for each in verdict.conclusions):  # it is the same cause
        verdict.conclusions += [Conclusion(each) for each in stray_contexts(job, sources, final)]
    verdict.conclusions += [Conclusion(each) for world in job.worlds for each in silent_findings(world, sources, final)]
    distinct: dict[tuple[str, str], Conclusion] = {}
    for each in verdict.conclusions:
        distinct.setdefault((each.finding.code, each.finding.summary), each)
    verdict.conclusions = list(distinct.values())[:MOST_CONCLUSIONS]
    return verdict


def _restarted(job: Job, processes: list[Process]) -> bool:
    """Whether the launcher has begun another attempt, which the verdict is then about."""
    if "attempts" not in job.memo:
        by_attempt = sorted(job.processes, key=lambda each: each.attempt)
        job.memo["attempts"] = {(each.node, each.header.parent): each.attempt for each in by_attempt}
    return any(job.memo["attempts"][each.node, each.header.parent] > each.attempt for each in processes)


def _of_loners(job: Job, claimed: set[Process], sources: Sources) -> list[Conclusion]:
    """A failed command's torch processes that never joined a group."""
    loners = [each for each in job.processes if each not in claimed and not each.is_launcher]
    loners = [each for each in loners if (each.runs_torch or each.seat is not None) and not _restarted(job, [each])]
    deaths = [death for process in loners if (death := death_of(process)) and not death.is_orderly]
    return _crashes(deaths, [], None, sources)[:1]


def _of_world(
    job: Job, world: World, seated: list[Process], standstill: Standstill | None, sources: Sources, status: int | None
) -> list[Conclusion]:
    blocks = {found[0].operation.rank: found[0] for found in standstill.blocks.values()} if standstill else {}
    deaths = [death for process in seated if process.world in (world, None) and (death := death_of(process))]
    if world.blind:
        return _crashes(
            [each for each in deaths if not each.is_orderly and not each.is_transport_error], [], world, sources
        )
    delays.track(job, world, blocks)
    if expired := expiry(job, world, deaths):
        deaths = [death for death in deaths if death.process not in expired.fallout or death.is_transport_error]
    if expired and (expired.delay.late or expired.delay.blocks):  # what happened after it says no more than that
        broken_off = dict(expired.delay.blocks)
    else:
        broken_off = _broken_off(job, world, deaths, set(blocks), status)
    held = {**broken_off, **blocks}
    clashes = _clashes(world, held)
    suspects = [*clashes, *(block.operation[::2] for block in held.values())]
    hidden = [death for line, position in dict.fromkeys(suspects) for death in _hidden_errors(world, line, position)]
    awaited = {holder(job, world, rank) for block in _distinct(held) for rank in block.on}
    hiding = {each.process for each in hidden}
    causes = [
        death
        for death in {death.process: death for death in [*hidden, *deaths]}.values()
        if not death.is_transport_error and (not death.is_orderly or death.process in awaited)
        if death.process in hiding or not _follows_from(death, clashes, held)
    ]
    membership = membership_finding(world, sources)
    if membership and not hidden:
        return [Conclusion(membership, world)]
    crashes = _crashes(causes, sorted(set(held) - {each.process.seat for each in causes}), world, sources)
    if hidden:
        return [
            Conclusion(each.finding, world, suspects[0], held, rests_on_waits=not clashes and not deaths)
            for each in crashes
        ]
    conclusions = [_divergence(job, line, position, sources) for line, position in clashes]
    explained = any(
        line.in_step_at < position or ((conflict := line.conflict_at(position)) and conflict.fatal)
        for line, position in clashes
    )
    if not crashes and not explained and (hang := _hang(job, world, held, sources)):
        hang.rests_on_waits = not broken_off
        conclusions.append(hang)
    elif not crashes and not explained and expired:
        row = expired.delay.wait.operation[::2]
        conclusions.append(Conclusion(timeout_finding(world, expired.delay, sources), world, row))
    if not crashes and not conclusions and (status is not None or all(each.is_over for each in seated)):
        if broken := transport_finding(world, deaths, sources):
            return [Conclusion(broken, world)]
        crashes = _crashes([death for death in deaths if not death.is_orderly][:1], [], world, sources)
    for conclusion in conclusions + crashes:
        conclusion.held = held
    return conclusions + crashes


def _distinct(held: dict[int, Block]) -> list[Block]:
    """Of the ranks that wait in one row for the same others, the lowest."""
    return list(
        {(block.operation[::2], id(block.on)): block for _, block in sorted(held.items(), reverse=True)}.values()
    )


def _divergence(job: Job, line: Line, position: int, sources: Sources) -> Conclusion:
    start = first_divergence(line, position) if line.kind == "collective" else position
    return Conclusion(divergence_finding(job, line, position, sources), line.group.world, (line, start))


def _clashes(world: World, held: dict[int, Block]) -> list[tuple[Line, int]]:
    found = [(line, clash.position) for line in world.lines.values() for clash in line.clashes]
    # Ranks can clash in a row that a third has not reached.
    frontier = {(line, line.checked) for line in world.lines.values() if line.kind == "collective"}
    fresh: dict[Line, int] = {}
    for line, position in frontier | {block.operation[::2] for block in held.values()}:
        unseen = position >= line.checked and not line.clashes and not loosely_matched(line)
        if unseen and line.conflict_at(position):
            fresh[line] = min(position, fresh.get(line, position))
    return found + list(fresh.items())


def _broken_off(job: Job, world: World, deaths: list[Death], blocked: set[int], status: int | None) -> dict[int, Block]:
    """Waits that nobody answered and that are over: the rank raised, was killed, or its backend let it pass."""
    dead = {death.process for death in deaths}
    found: dict[int, Block] = {}
    answers: dict[tuple, tuple[tuple[int, ...], bool]] = {}
    for rank, process in world.ranks.items():
        # A wait that raised is the program's own affair if it then runs to a good end.
        if process.failed and process.world is world:
            operations = process.failed if process in dead or (status and process.is_over) else []
        elif process.is_over or rank in world.whole.left:
            operations = _unanswered(world, process, rank)
        else:
            operations = []
        for operation in operations:
            needed, key = need(operation).ranks, (role(operation), process.timed_out)
            if key not in answers:
                answers[key] = (
                    tuple(other for other in needed if _went_first(job, operation.line, other, process)),
                    all(other in blocked or (other in world.ranks and world.ranks[other].failed) for other in needed),
                )
            gone, peers_held = answers[key]
            if gone or (process.failed and (peers_held if needed else operation.line.conflict_at(operation.position))):
                found.setdefault(rank, Block(operation, gone or needed))
    return found


def _went_first(job: Job, line: Line, rank: int, waiter: Process) -> bool:
    """A slow rank that its launcher ends after the waiter's timeout was not missing."""
    peer = holder(job, line.group.world, rank)
    return has_gone(job, line, rank) and not (waiter.timed_out and peer and peer.end and not peer.exit)


def _unanswered(world: World, process: Process, rank: int) -> list[Operation]:
    last_waits = process.state.waits if process.state and not process.exit else []
    launches = process.state.launches if process.state and not process.exit else []
    waited = process.operations_of(ticket for wait in last_waits for ticket in wait.tickets)
    waited += process.operations_of(ticket for launch in launches if launch.observed for ticket in launch.tickets)
    lines = [line for line, _ in process.lanes.values() if line.group.world is world and line.kind == "collective"]
    firsts = [Operation(line, rank, line.checked) for line in lines if line.broken_at is None]
    synchronous = [each for each in firsts if each.call and each.call.signature.sync]
    return [each for each in waited if each.line.group.world is world] + synchronous


def _hidden_errors(world: World, line: Line, position: int) -> list[Death]:
    """Exceptions on their way up, whose `finally` or `except` is stuck in this row."""
    row = line.row(position)
    errors = {rank: call.spot.unwinding for rank, call in row.items() if call.spot.unwinding}
    errors.update(
        {
            rank: spot.unwinding
            for rank in line.absent(position)
            if (spot := world.whole.left.get(rank)) and spot.unwinding
        }
    )
    if len(errors) == len(line.members):
        return []
    deaths = []
    for rank, failure in errors.items():
        earlier = line.call(rank, position - UNWINDING_ROWS) if position >= UNWINDING_ROWS else None
        if not is_transport_error(failure) and not (earlier and earlier.spot.unwinding == failure):
            hidden_by = wording.activity(row[rank]) if rank in row else ""
            deaths.append(Death(world.ranks[rank], 0, failure, hidden_by=hidden_by))
    return deaths


def _follows_from(death: Death, clashes: list[tuple[Line, int]], held: dict[int, Block]) -> bool:
    """Whether a rank died of a collective that had already gone wrong."""
    rank = death.process.rank
    if rank is None:
        return False
    if rank in held and (death.failure is None or death.process.failed):
        return death.failure is not None or death.is_orderly or not _killed_first(death, held)
    for line, position in clashes:
        call, conflict = line.call(rank, position), line.conflict_at(position)
        same_line = call and death.failure and death.failure.frames[:1] == call.spot.frames[:1]
        if call and (
            same_line or (conflict and conflict.fatal) or line.in_step_at < position and death.failure is None
        ):
            return True
    return False


def _killed_first(death: Death, held: dict[int, Block]) -> bool:
    """A rank that is killed while it waits is the cause, unless the rank that it waited for had gone before."""
    block = held[death.process.rank or 0]
    world = block.operation.line.group.world
    firsts, _ = world.remember(("first ends", id(block.on)), lambda: (_first_ends(world, block.on), block.on))
    return firsts.get(death.process.node, -math.inf) > death.time


def _first_ends(world: World, ranks: tuple[int, ...]) -> dict[str, float]:
    """By node, as each has its own clock. It is minus infinity while one of them lives."""
    firsts: dict[str, float] = {}
    for peer in filter(None, map(world.ranks.get, ranks)):
        end = peer.crash or peer.exit or peer.end
        firsts[peer.node] = min(end.time if end else -math.inf, firsts.get(peer.node, math.inf))
    return firsts


def _crashes(deaths: list[Death], waiters: list[int], world: World | None, sources: Sources) -> list[Conclusion]:
    one_clock = len({death.process.node for death in deaths}) == 1
    by_cause: dict[object, list[Death]] = {}
    for death in sorted(
        deaths, key=lambda death: death.time if one_clock else (death.failure is None, death.process.seat)
    ):
        cause = (death.failure.type, death.failure.frames[:1]) if death.failure else (death.status, death.frames[:1])
        # Once a rank is dead its launcher kills the others.
        if death.failure or not by_cause or (cause in by_cause and death.frames and death.status != -9):
            by_cause.setdefault(cause, []).append(death)
    return [
        Conclusion(placement_finding(same, sources) or crash_finding(same, waiters, sources), world)
        for same in by_cause.values()
    ]


def _hang(job: Job, world: World, held: dict[int, Block], sources: Sources) -> Conclusion | None:
    if cycle := find_cycle(held):
        line, _, position = cycle[0].operation
        return Conclusion(cycle_finding(cycle, held, sources), world, (line, position))
    # The others only wait for the ranks that wait for one that has gone.
    roots = [block.operation for block in _distinct(held) if any(_is_root(job, block, rank, held) for rank in block.on)]
    first = min(roots, key=lambda operation: (operation.position, operation.rank), default=None)
    return _divergence(job, first.line, first.position, sources) if first else None


def _is_root(job: Job, block: Block, rank: int, held: dict[int, Block]) -> bool:
    process = holder(job, block.operation.line.group.world, rank)
    joining = bool(process and process.now and process.now.joining)
    return rank not in held and (joining or has_gone(job, block.operation.line, rank))
