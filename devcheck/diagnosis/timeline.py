"""The ranks' collectives around the first divergence, and who waits for whom, as data for a report."""

from msgspec import Struct

from . import wording
from .delays import awaited
from .job import Job
from .lines import Call
from .needs import need
from .proof import Block
from .source import Sources
from .verdict import Conclusion

ROWS_BEFORE, ROWS_AFTER, MOST_LANES = 3, 2, 16


class Step(Struct, frozen=True):
    operation: str
    payload: str
    about: str
    where: str


class Lane(Struct):
    ranks: list[int]
    steps: list[Step | None]  # None where these ranks never got there


class Timeline(Struct):
    group: str
    first: int  # the number of the first step, from 1
    divergence: int | None
    lanes: list[Lane]


class Waiting(Struct):
    ranks: list[int]
    on: list[int]
    activity: str
    where: str


def timeline(job: Job, conclusions: list[Conclusion], sources: Sources) -> Timeline | None:
    row = next((each.row for each in conclusions if each.row), None)
    lines = [line for world in job.worlds[-1:] for line in world.lines.values() if line.kind == "collective"]
    line = row[0] if row else max(lines, key=lambda line: line.length, default=None)
    if line is None:
        return None
    focus = row[1] if row else max(0, line.length - 1 - ROWS_AFTER)
    positions = range(max(0, focus - ROWS_BEFORE), min(line.length, focus + ROWS_AFTER + 1))
    seen = [rank for rank in line.members if rank in line.group.world.ranks]
    steps = {rank: tuple(_step(line.call(rank, position), sources) for position in positions) for rank in seen}
    lanes = [Lane(ranks, list(each)) for ranks, each in wording.fold(steps, lambda each: each)[:MOST_LANES]]
    lanes.sort(key=lambda lane: lane.ranks)
    return Timeline(wording.ranks(seen), positions.start + 1, focus + 1 if row else None, lanes)


def _where(call: Call, sources: Sources) -> str:
    return sources.where(call.spot.frames[0]) if call.spot.frames else ""


def _step(call: Call | None, sources: Sources) -> Step | None:
    if call is None:
        return None
    signature, about = call.signature, wording.activity(call).replace("`", "")
    payload = f"{signature.dtype}{list(signature.shape)}" if signature.dtype else ""
    about = about.removeprefix(f"{signature.operation}()").strip().replace("another training", "a training")
    return Step(signature.operation, payload, about, _where(call, sources))


def waits(job: Job, conclusions: list[Conclusion], sources: Sources) -> list[Waiting]:
    held = next((each.held for each in conclusions if each.held), None)
    if held is None:
        operations = [wait.operation for process in job.processes if (wait := awaited(process))]
        held = {operation.rank: Block(operation, need(operation).ranks) for operation in operations}
    places, others = {}, {}
    for rank, (operation, on) in held.items():
        if call := operation.call:
            # In a clash, each side waits for the others to make its own call.
            key = id(on) if on else (*operation[::2], id(call))
            if key not in others:
                row = operation.line.row(operation.position)
                others[key] = frozenset(on or (other for other, theirs in row.items() if theirs is not call))
            places[rank] = (others[key], wording.activity(call, operation.line.group), _where(call, sources))
    folded = wording.fold(places, lambda place: place)[:MOST_LANES]
    return [Waiting(ranks, sorted(on), activity, where) for ranks, (on, activity, where) in folded]
