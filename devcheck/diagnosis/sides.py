"""The sides of a row that went wrong, and which of them makes a call that the others have passed by."""

from collections.abc import Iterable
from typing import NamedTuple

from . import wording
from .lines import Call, Line
from .matching import same_place
from .records import Branch, Spot, Stack


class Side(NamedTuple):
    """Ranks that make one call from one place."""

    ranks: list[int]
    call: Call
    line: Line
    position: int = -1

    @property
    def frames(self) -> Stack:
        return _place(self.call.spot)[0]

    def is_known_to(self, rank: int) -> bool:
        """Whether that rank has made this call too, at another time."""
        return any(same_place(call.spot, self.call.spot) for call in self.line.distinct_calls(rank))


def _place(spot: Spot) -> tuple[Stack, tuple[Branch, ...]]:
    """A logged value is synced far from the `self.log` that asked for it."""
    is_logged = spot.logged_at and wording.runs_whole_loop(spot)
    return (spot.logged_at, spot.logged_branches) if is_logged else (spot.frames, spot.branches)


def _branches(spot: Spot) -> dict[tuple, Branch]:
    frames, branches = _place(spot)
    return {(frames[each.depth].file, each.line, each.offset): each for each in branches}


def sides_at(line: Line, position: int) -> list[Side]:
    def place(call: Call) -> object:
        spot = call.spot
        return spot.frames[:3], spot.route, spot.key, spot.labels, spot.state, call.signature.operation

    return [Side(ranks, call, line, position) for ranks, call in wording.fold(line.row(position), place)]


def own_branches(side: Side, others: Iterable[Spot]) -> list[Branch]:
    """Those that this side has taken and the calls at `others` have not, innermost first."""
    theirs = {(key, branch.jumped) for spot in others for key, branch in _branches(spot).items()}
    return [branch for key, branch in _branches(side.call.spot).items() if (key, branch.jumped) not in theirs]


def own_tests(side: Side, *others: Spot) -> list[Branch]:
    """The same without loops. A test inside a loop that the others have left does not keep them from the call."""
    own = own_branches(side, others)
    outside = max((at + 1 for at, branch in enumerate(own) if branch.is_loop), default=0)
    return own[outside:] or [branch for branch in own if not branch.is_loop]


def in_opposite_arms(one: Side, other: Side) -> bool:
    mine, theirs = _branches(one.call.spot), _branches(other.call.spot)
    return any(mine[key].jumped != theirs[key].jumped for key in mine.keys() & theirs.keys())


def most_suspicious(sides: list[Side]) -> Side:
    return max(sides, key=lambda side: _suspicion(side, next(each for each in sides if each is not side)))


def _suspicion(side: Side, other: Side) -> tuple[bool, ...]:
    """How much this side looks like the one that does something extra, the strongest evidence first."""
    spot, own, is_known = side.call.spot, own_branches(side, [other.call.spot]), side.is_known_to(other.ranks[0])
    in_loop, passes = any(branch.is_loop for branch in own), side.line.passes.get(side.ranks[0])
    is_conditional = any(not branch.is_loop for branch in own)
    here, there = side.frames[:1], other.frames[:1]
    return (
        # It is in a hook, and the other in the framework's own code.
        wording.runs_whole_loop(other.call.spot) and here != there and side.frames[-1:] == other.frames[-1:] != here,
        bool(own) and _is_behind(side, other),
        # It is still in a pass over its data that the other has ended.
        in_loop and is_known and passes is not None and side.position not in passes,
        is_conditional and not is_known,
        in_loop,
        is_conditional,
        bool(spot.key or spot.metric or spot.purpose not in ("", "step")),
        spot.purpose == "step",
        here < there,
    )


def _is_behind(side: Side, other: Side) -> bool:
    """Whether it is at an earlier line of a function that both are in, with no loop that could turn the order round."""
    mine, theirs = _branches(side.call.spot), _branches(other.call.spot)
    if any(mine[key].is_loop for key in mine.keys() & theirs.keys()) or wording.runs_whole_loop(side.call.spot):
        return False
    for one, another in zip(side.frames[::-1], other.frames[::-1], strict=False):
        if one != another:
            return (one.file, one.function) == (another.file, another.function) and one.line < another.line
    return False
