"""The ranks' collectives around the first divergence, and who waits for whom, as data for a report."""

from msgspec import Struct

from ..model.job import Job
from ..model.matching import Call
from ..model.scripts import Scripts
from ..model.waits.delays import awaited
from ..model.waits.needs import need
from ..model.waits.proof import StuckWait
from . import wording
from .registry import Conclusion

SHOWN_BEFORE, SHOWN_AFTER, MOST_LANES = 3, 2, 16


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


def timeline(job: Job, conclusions: list[Conclusion]) -> Timeline | None:
    collective = next((each.collective for each in conclusions if each.collective), None)
    sequences = [
        sequence for world in job.worlds[-1:] for sequence in world.sequences.values() if sequence.kind == "collective"
    ]
    sequence = collective[0] if collective else max(sequences, key=lambda sequence: sequence.length, default=None)
    if sequence is None:
        return None
    focus = collective[1] if collective else max(0, sequence.length - 1 - SHOWN_AFTER)
    positions = range(max(0, focus - SHOWN_BEFORE), min(sequence.length, focus + SHOWN_AFTER + 1))
    seen = [rank for rank in sequence.members if rank in sequence.group.world.ranks]
    calls = {rank: [sequence.call(rank, position) for position in positions] for rank in seen}
    distinct = {id(call): call for each in calls.values() for call in each}  # equal calls are one object
    described = {key: _step(call, job.scripts) for key, call in distinct.items()}
    steps = {rank: tuple(described[id(call)] for call in each) for rank, each in calls.items()}
    lanes = [Lane(ranks, list(each)) for ranks, each in wording.fold(steps, lambda each: each)[:MOST_LANES]]
    lanes.sort(key=lambda lane: lane.ranks)
    return Timeline(wording.ranks(seen), positions.start + 1, focus + 1 if collective else None, lanes)


def _where(call: Call, scripts: Scripts) -> str:
    return scripts.where(call.call_site.frames[0]) if call.call_site.frames else ""


def _step(call: Call | None, scripts: Scripts) -> Step | None:
    if call is None:
        return None
    signature, about = call.signature, wording.activity(call).replace("`", "")
    payload = f"{signature.dtype}{list(signature.shape)}" if signature.dtype else ""
    about = about.removeprefix(f"{signature.operation}()").strip().replace("another training", "a training")
    return Step(signature.operation, payload, about, _where(call, scripts))


def waits(job: Job, conclusions: list[Conclusion]) -> list[Waiting]:
    held = next((each.waits for each in conclusions if each.waits), None)
    if held is None:
        operations = [wait.operation for process in job.processes if (wait := awaited(process))]
        held = {operation.rank: StuckWait(operation, need(operation).ranks) for operation in operations}
    places, others = {}, {}
    for rank, (operation, on) in held.items():
        if call := operation.call:
            # In a clash, each side waits for the others to make its own call.
            key = id(on) if on else (*operation.collective, id(call))
            if key not in others:
                by_rank = operation.sequence.by_rank(operation.position)
                others[key] = frozenset(on or (other for other, theirs in by_rank.items() if theirs is not call))
            places[rank] = (others[key], wording.activity(call, operation.sequence.group), _where(call, job.scripts))
    folded = wording.fold(places, lambda place: place)[:MOST_LANES]
    return [Waiting(ranks, sorted(on), activity, where) for ranks, (on, activity, where) in folded]
