"""`file-race`: ranks use one file or folder, and no collective or message orders them."""

import itertools
from collections.abc import Iterator

from ...model.job import Event, Moment
from ...model.views import WorldView
from ...model.waits.ordering import happened_before
from ...protocol.races import FileRecord
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, check

FILE_RACE = Code("file-race", "warning")
MOST_RANKS = 4  # that are compared for one file, besides one that writes it
MOST_FINDINGS = 3
CONVINCING = 20  # verdicts in a row. At the first, the operations that order two ranks may not have been read yet.

Access = Event[FileRecord]


class _Unordered(dict[tuple[int, int], int]):
    """For each pair of accesses, how often nothing was seen to order them, or -1 once something has."""

    def holds_for(self, one: Access, other: Access) -> bool:
        key = one.moment.serial, other.moment.serial
        if 0 <= (count := self.get(key, 0)) < CONVINCING:
            first, second = (Moment(each.moment.process, each.record.operations, 0) for each in (one, other))
            answers = happened_before(first, second), happened_before(second, first)
            self[key] = -1 if True in answers else (CONVINCING if count else -1) if None in answers else count + 1
        return self[key] > 0


def _clash(one: FileRecord, other: FileRecord) -> bool:
    if one.access == "make":
        return other.access == "check" and other.frames[:1] == one.checked_at
    return one.access == "write" and other.access in ("read", "write")


def _race(accesses: list[Access], unordered: _Unordered) -> tuple[Access, Access] | None:
    changing = [each for each in accesses if each.record.access in ("write", "make")]
    processes = [*dict.fromkeys(each.moment.process for each in [*changing[:1], *accesses])][: 1 + MOST_RANKS]
    some = [each for each in accesses if each.moment.process in processes] if changing else []
    for one, other in itertools.permutations(some, 2):
        is_candidate = one.moment.process is not other.moment.process and _clash(one.record, other.record)
        if is_candidate and unordered.holds_for(one, other):
            return one, other
    return None


@check(Stage.WRONG_MODEL)
def racing_files(view: WorldView) -> Iterator[Finding]:
    by_file: dict[tuple[str, str], list[Access]] = {}
    for event in view.job.events(FileRecord):
        process = event.moment.process
        if process.world is view.world and not process.blind and not process.trace.has_unread:
            by_file.setdefault((process.node, event.record.path), []).append(event)  # a node may have its own disk
    races = filter(None, (_race(each, view.world.kept(_Unordered)) for each in by_file.values()))
    by_lines = {frozenset(each.record.frames[:1] for each in race): race for race in reversed(list(races))}
    return (_finding(*race, view) for race in list(reversed(by_lines.values()))[:MOST_FINDINGS])


def _finding(one: Access, other: Access, view: WorldView) -> Finding:
    (first, second), path = (
        (each.moment.process.rank or 0 for each in (one, other)),
        view.scripts.short(one.record.path),
    )
    both, site = [first, second], view.scripts.site
    sites = [site(both, one.record.frames)]
    if one.record.access == "make":
        summary = f"{wording.ranks(both)} check for the folder {path} and then make it, and one may come between"
        help = "make it with `exist_ok=True`, and leave out the check"
    elif other.record.access == "write":
        summary = f"{wording.ranks(both)} write {path} with nothing to order them, which can leave a mix of both"
        help = "write it on one rank only, or put the rank in its name"
        if one.record.frames[:1] != other.record.frames[:1]:
            sites = [site([first], one.record.frames), site([second], other.record.frames)]
    else:
        summary = f"rank {second} reads {path}, which rank {first} writes, with nothing to order them"
        help = "call `barrier()` on every rank between the write and the read, and between the read and the next write"
        sites = [site([second], other.record.frames, "reads it"), site([first], one.record.frames, "writes it")]
    return FILE_RACE(summary, help, sites, ["whether this goes wrong is a matter of timing"], blamed=[])
