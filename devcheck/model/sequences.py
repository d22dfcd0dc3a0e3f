"""Every member's calls, lined up as the backend pairs them. Only the latest, and remarkable ones, are kept."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from .matching import Call, Conflict, conflict, same_place

T = TypeVar("T")

KEPT_POSITIONS = 2_048  # before the newest that was checked
WINDOW = 64  # positions kept on each side of a remarkable one
MOST_REMARKABLE = 50

CallsByRank = dict[int, Call]


class Memo(dict[object, Any]):
    """Answers that take a pass over the ranks, and that each rank asks for. The job empties it at each change."""

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        if key not in self:
            self[key] = compute()
        return self[key]


class Clash(NamedTuple):
    position: int
    conflict: Conflict


class CallTable:
    """Position N holds the Nth call of each member."""

    def __init__(self, members: tuple[int, ...], kind: str, memo: Memo) -> None:
        self.members, self.kind, self._memo = members, kind, memo
        self.calls: dict[int, list[Call]] = {}
        self.starts: dict[int, int] = {}  # for each rank, the position of the first of its `calls`
        self.passes: dict[int, list[int]] = {}  # for each rank, the positions that follow a DataLoader's first batch
        self.checked = 0  # the positions before this one have been compared,
        self.unread = 0  # less so many that were deleted before they could be
        self.uneven = False  # some call lists sizes by peer, so equal calls may still conflict
        self.broken_at: int | None = None  # a wait raised here, and later calls need not pair up
        self.clashes: list[Clash] = []
        self.drifts: list[int] = []  # positions whose calls agree, but come from different places
        self.in_step_at = -1  # the last position whose calls came from one place
        self._kept: dict[int, CallsByRank] = {}
        self._seen: set[object] = set()

    @property
    def backend(self) -> str:
        """Whose rules say whether calls agree."""
        raise NotImplementedError

    def count(self, rank: int) -> int:
        return self.starts.get(rank, 0) + len(self.calls[rank]) if rank in self.calls else 0

    @property
    def length(self) -> int:
        return max(map(self.count, self.calls), default=0)

    def by_rank(self, position: int) -> CallsByRank:
        return self._memo.remember(("by rank", self, position), lambda: self._by_rank(position))

    def _by_rank(self, position: int) -> CallsByRank:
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

    def absent(self, position: int) -> tuple[int, ...]:
        absent = (rank for rank in self.members if self.count(rank) <= position)
        return self._memo.remember(("absent", self, position), lambda: tuple(absent))

    def is_broken_before(self, position: int) -> bool:
        return self.broken_at is not None and position > self.broken_at

    def conflict_at(self, position: int) -> Conflict | None:
        if self.kind == "creation" or self.is_broken_before(position):
            return None
        key = ("conflict", self, position)
        return self._memo.remember(key, lambda: conflict(self.by_rank(position), self.members, self.backend))

    def skip_to(self, rank: int, count: int) -> None:
        calls = self.calls.setdefault(rank, [])
        if count > self.count(rank):
            calls.clear()
            self.starts[rank] = count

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
        """Compare the positions that all the `observed` members have reached."""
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
        if self.checked - min(starts) > 2 * KEPT_POSITIONS and len(observed) == len(self.calls):
            self._forget_before(self.checked - KEPT_POSITIONS)

    def _inspect(self, position: int, calls: tuple[Call, ...]) -> bool:
        """Note calls that clash or drift. True when they agree and come from one line of the user's."""
        if not self.uneven and all(call is calls[0] for call in calls):
            return True
        found, first = self.conflict_at(position), calls[0].call_site
        drifting = self.kind == "collective" and not all(same_place(first, call.call_site) for call in calls)
        if not found and not drifting:
            return True
        places = (bool(found), frozenset((call.call_site.frames, call.call_site.route) for call in calls))
        # What follows a clash is its fallout, until the ranks are in step again.
        fallout = bool(self.clashes) and self.in_step_at < self.clashes[-1].position
        if places not in self._seen and not fallout:
            if found and len(self.clashes) < MOST_REMARKABLE:
                self._seen.add(places)
                self.clashes.append(Clash(position, found))
            elif not found and len(self.drifts) < MOST_REMARKABLE:
                self._seen.add(places)
                self.drifts.append(position)
        return not found and all(same_place(first, call.call_site, depth=1) for call in calls)

    def _forget_before(self, position: int) -> None:
        first = min(self.starts.get(rank, 0) for rank in self.calls)
        for remarkable in (*self.drifts, *(clash.position for clash in self.clashes)):
            for kept in range(max(first, remarkable - WINDOW), min(position, remarkable + WINDOW)):
                self._kept[kept] = self._by_rank(kept)
        for rank, calls in self.calls.items():
            if (start := self.starts.get(rank, 0)) < position:
                del calls[: position - start]
                self.starts[rank] = position
