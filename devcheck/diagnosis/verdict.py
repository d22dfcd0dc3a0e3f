"""Puts the families together: one conclusion for each cause, the root cause first."""

from dataclasses import dataclass, field

from . import delays
from .broken_waits import broken_waits
from .contexts import stray_contexts
from .crashes import Death, crash_finding, death_of
from .deadlocks import cycle_finding, find_cycle
from .divergence import divergence_finding, first_divergence
from .emulation import limit_in
from .fallout import follows_from, hidden_errors
from .findings import Finding
from .job import Job, loosely_matched
from .lines import Line
from .membership import membership_finding
from .needs import has_gone
from .placement import placement_finding
from .proof import Block
from .retries import is_caught, is_restarted, is_tried_again
from .seats import holder
from .silent import silent_findings
from .source import Sources
from .timeouts import expiry, timeout_finding, transport_finding
from .waiting import Standstill, standstills
from .world import Process, World

MOST_CONCLUSIONS = 10


@dataclass(eq=False)
class Conclusion:
    finding: Finding
    world: World | None = None
    row: tuple[Line, int] | None = None  # the first divergence
    held: dict[int, Block] = field(default_factory=dict)  # the waits that never ended, by rank
    rests_on_waits: bool = False  # it holds only for as long as the world's standstill does
    death: Death | None = None  # the first that it is about, if it is about how ranks failed


@dataclass
class Verdict:
    conclusions: list[Conclusion] = field(default_factory=list)
    standstills: dict[World, Standstill] = field(default_factory=dict)
    suspects: set[Process] = field(default_factory=set)  # stuck, if their hosts are waiting for their GPUs
    survived: list[Finding] = field(default_factory=list)  # failures that the command has gone on from


def diagnose(job: Job, sources: Sources, status: int | None = None) -> Verdict:
    """`status` is the command's, once it has ended."""
    job.check()
    verdict = Verdict([], *standstills(job))
    if any(fault.where == "_watch_torch" for fault in job.faults) and job.virtual:  # whatever follows is its fallout
        return verdict
    claimed: set[Process] = set()
    for world in job.worlds:
        seated = [process for rank in range(world.size) if (process := holder(job, world, rank))]
        claimed.update(seated)
        if not is_restarted(job, seated):
            verdict.conclusions += _of_world(job, world, seated, verdict.standstills.get(world), sources, status)
    survived = [each for each in verdict.conclusions if _is_survived(job, each)]
    verdict.conclusions = [each for each in verdict.conclusions if each not in survived]
    if status and not verdict.conclusions:
        verdict.conclusions = _of_loners(job, claimed, sources) or survived[-1:]
    verdict.survived = [each.finding for each in survived if each not in verdict.conclusions]
    if job.virtual:
        verdict.conclusions = [
            each for each in verdict.conclusions if not (each.death and limit_in(each.death.failure))
        ]
    final = status is not None
    if all(each.finding.code != "duplicate-device" for each in verdict.conclusions):  # it is the same cause
        verdict.conclusions += [Conclusion(each) for each in stray_contexts(job, sources, final)]
    verdict.conclusions += [Conclusion(each) for world in job.worlds for each in silent_findings(world, sources, final)]
    distinct: dict[tuple[str, str], Conclusion] = {}
    for each in verdict.conclusions:
        distinct.setdefault((each.finding.code, each.finding.summary), each)
    verdict.conclusions = list(distinct.values())[:MOST_CONCLUSIONS]
    return verdict


def _is_survived(job: Job, conclusion: Conclusion) -> bool:
    death, world = conclusion.death, conclusion.world
    if death is None or world is None or death.hidden_by:
        return False
    return is_caught(job, death.process, death.time) or is_tried_again(job, world, death.process, death.time)


def _of_loners(job: Job, claimed: set[Process], sources: Sources) -> list[Conclusion]:
    """A failed command's torch processes that never joined a group."""
    loners = [each for each in job.processes if each not in claimed and not each.is_launcher]
    loners = [each for each in loners if (each.runs_torch or each.seat is not None) and not is_restarted(job, [each])]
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
        broken_off = broken_waits(job, world, deaths, set(blocks), status)
    held = {**broken_off, **blocks}
    clashes = _clashes(world, held)
    suspects = [*clashes, *(block.operation[::2] for block in held.values())]
    hidden = [death for line, position in dict.fromkeys(suspects) for death in hidden_errors(world, line, position)]
    awaited = {holder(job, world, rank) for block in _distinct(held) for rank in block.on}
    hiding = {each.process for each in hidden}
    causes = [
        death
        for death in {death.process: death for death in [*hidden, *deaths]}.values()
        if not death.is_transport_error and (not death.is_orderly or death.process in awaited)
        if death.process in hiding or not follows_from(death, clashes, held)
    ]
    membership = membership_finding(world, sources)
    if membership and not hidden:
        return [Conclusion(membership, world)]
    crashes = _crashes(causes, sorted(set(held) - {each.process.seat for each in causes}), world, sources)
    if hidden:
        return [
            Conclusion(each.finding, world, suspects[0], held, not clashes and not deaths, each.death)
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
    elif expired and not explained and expired.delay.ended.isdisjoint(death.process for death in causes):
        row = expired.delay.wait.operation[::2]
        timeout = timeout_finding(world, expired.delay, sources)
        conclusions.append(Conclusion(timeout, world, row, death=next(iter(deaths), None)))
    if not crashes and not conclusions and (status is not None or all(each.is_over for each in seated)):
        if broken := transport_finding(world, deaths, sources):
            return [Conclusion(broken, world, death=deaths[0])]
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
        Conclusion(placement_finding(same, sources) or crash_finding(same, waiters, sources), world, death=same[0])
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
