"""Every rank's operations, lined up as the backend pairs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from .matching import Conflict, conflict, same_place
from .records import Signature, Spot

if TYPE_CHECKING:
    from .world import World

KEPT_ROWS = 2_048  # before the newest that was checked
WINDOW = 64  # rows kept on each side of a remarkable one
MOST_REMARKABLE = 50


class Call(Struct, frozen=True):
    signature: Signature
    spot: Spot


Row = dict[int, Call]


class Clash(NamedTuple):
    position: int
    row: Row
    conflict: Conflict


@dataclass(eq=False)
class Group:
    world: World
    name: str
    members: tuple[int, ...]
    backend: str = ""
    trades: bool = False  # in an all-to-all, or in sends from a model's `forward`
    left: dict[int, Spot] = field(default_factory=dict)
    timeouts: dict[int, float] = field(default_factory=dict)
    open_receivers: set[tuple[int, int]] = field(default_factory=set)  # rank and tag of receives from any source

    @property
    def meeting(self) -> Line:
        """The calls that make this group."""
        return self.world.line(self, "creation", self.members)


@dataclass(eq=False)
class Line:
    """Row N holds the Nth operation of each member. A channel from a sender to a receiver is a line of two."""

    group: Group
    members: tuple[int, ...]
    kind: str  # creation, collective or channel
    on_stream: bool = False
    tag: int = 0  # of a creation, its step
    calls: dict[int, list[Call]] = field(default_factory=dict)
    starts: dict[int, int] = field(default_factory=dict)  # for each rank, the rows before its `calls`
    unread: int = 0  # rows that were deleted before they could be compared
    passes: dict[int, list[int]] = field(default_factory=dict)  # the rows that follow a DataLoader's first batch
    checked: int = 0
    uneven: bool = False  # some call lists sizes by peer, so equal calls may still conflict
    broken_at: int | None = None  # a wait raised here, and later rows need not pair up
    clashes: list[Clash] = field(default_factory=list)
    drifts: list[int] = field(default_factory=list)  # rows that agree, but come from different places
    in_step_at: int = -1  # the last row that came from one place on every rank
    _kept: dict[int, Row] = field(default_factory=dict)
    _seen: set[object] = field(default_factory=set)

    @property
    def is_meeting(self) -> bool:
        return self.kind == "creation" and not self.tag

    def count(self, rank: int) -> int:
        return self.starts.get(rank, 0) + len(self.calls[rank]) if rank in self.calls else 0

    @property
    def length(self) -> int:
        return max(map(self.count, self.calls), default=0)

    def row(self, position: int) -> Row:
        return self.group.world.remember(("row", self, position), lambda: self._row(position))

    def _row(self, position: int) -> Row:
        if not self.starts:
            return {rank: calls[position] for rank, calls in sorted(self.calls.items()) if position < len(calls)}
        return {rank: call for rank in sorted(self.calls) if (call := self.call(rank, position))}

    def call(self, rank: int, position: int) -> Call | None:
        at, calls = position - self.starts.get(rank, 0), self.calls.get(rank, ())
        if at < 0:
            return self._kept.get(position, {}).get(rank)
        return calls[at] if at < len(calls) else None

    def distinct_calls(self, rank: int) -> Iterable[Call]:
        """Of those that are kept."""
        return {id(call): call for call in self.calls.get(rank, ())}.values()

    def skip_to(self, rank: int, count: int) -> None:
        calls = self.calls.setdefault(rank, [])
        if count > self.count(rank):
            calls.clear()
            self.starts[rank] = count

    def absent(self, position: int) -> tuple[int, ...]:
        absent = (rank for rank in self.members if self.count(rank) <= position)
        return self.group.world.remember(("absent", self, position), lambda: tuple(absent))

    def is_broken_before(self, position: int) -> bool:
        return self.broken_at is not None and position > self.broken_at

    def conflict_at(self, position: int) -> Conflict | None:
        if self.kind == "creation" or self.is_broken_before(position):
            return None
        backend, key = "real nccl" if self.on_stream else self.group.backend, ("conflict", self, position)
        return self.group.world.remember(key, lambda: conflict(self.row(position), self.members, backend))

    def remove(self, rank: int, position: int) -> None:
        if (start := self.starts.get(rank, 0)) <= position < self.count(rank):
            del self.calls[rank][position - start]
            self._check_again(position)

    def break_at(self, position: int) -> None:
        if self.broken_at is None or position < self.broken_at:
            self.broken_at = position
            self._check_again(position + 1)

    def _check_again(self, position: int) -> None:
        self.checked = min(self.checked, max([position, *self.starts.values()]))
        self.clashes = [clash for clash in self.clashes if clash.position < position]
        self.drifts = [drift for drift in self.drifts if drift < position]
        self.in_step_at = min(self.in_step_at, position - 1)
        self._seen.clear()

    def check(self, observed: Sequence[int]) -> None:
        """Compare the rows that all the `observed` members have reached."""
        end = min((self.count(rank) for rank in observed), default=0)
        if end <= self.checked:
            return
        starts = [self.starts.get(rank, 0) for rank in observed]
        if (first := min(end, max(starts))) > self.checked:
            self.unread, self.checked = self.unread + first - self.checked, first
        if end <= self.checked:
            return
        fresh = [self.calls[rank][self.checked - at : end - at] for rank, at in zip(observed, starts, strict=True)]
        distinct = [fresh[0], *(calls for calls in fresh if calls != fresh[0])]
        if len(distinct) == 1 and not self.uneven:
            self.in_step_at = end - 1
        else:
            verdicts: dict[tuple[int, ...], bool] = {}
            for position, calls in enumerate(zip(*(fresh if self.uneven else distinct), strict=True), self.checked):
                key = tuple(map(id, calls))
                if key not in verdicts:
                    verdicts[key] = self._inspect(position, calls)
                if verdicts[key]:
                    self.in_step_at = position
        self.checked = end
        if self.checked - min(starts) > 2 * KEPT_ROWS and len(observed) == len(self.calls):
            self._forget_before(self.checked - KEPT_ROWS)

    def _inspect(self, position: int, calls: tuple[Call, ...]) -> bool:
        """Note a row that clashes or drifts. True when it agrees and comes from one line."""
        if not self.uneven and all(call is calls[0] for call in calls):
            return True
        found = self.conflict_at(position)
        drifting = self.kind == "collective" and not all(same_place(calls[0].spot, call.spot) for call in calls)
        if not found and not drifting:
            return True
        places = (bool(found), frozenset((call.spot.frames, call.spot.route) for call in calls))
        # What follows a clash is its fallout, until the ranks are in step again.
        fallout = bool(self.clashes) and self.in_step_at < self.clashes[-1].position
        if places not in self._seen and not fallout:
            if found and len(self.clashes) < MOST_REMARKABLE:
                self._seen.add(places)
                self.clashes.append(Clash(position, self.row(position), found))
            elif not found and len(self.drifts) < MOST_REMARKABLE:
                self._seen.add(places)
                self.drifts.append(position)
        return not found and all(same_place(calls[0].spot, call.spot, depth=1) for call in calls)

    def _forget_before(self, position: int) -> None:
        first = min(self.starts.get(rank, 0) for rank in self.calls)
        for remarkable in (*self.drifts, *(clash.position for clash in self.clashes)):
            for kept in range(max(first, remarkable - WINDOW), min(position, remarkable + WINDOW)):
                self._kept[kept] = self._row(kept)
        for rank, calls in self.calls.items():
            if (start := self.starts.get(rank, 0)) < position:
                del calls[: position - start]
                self.starts[rank] = position
