"""The sides of a collective that went wrong, and which of them makes a call that the others have passed by."""

from collections.abc import Iterable
from typing import NamedTuple

from ...model.matching import Call, same_place
from ...model.world import Group, OpSequence
from ...protocol.values import Branch, CallSite, Stack
from .. import wording

MOST_SIDES = 6  # that a finding shows


class Side(NamedTuple):
    """Ranks that make one call from one place."""

    ranks: list[int]
    call: Call
    sequence: OpSequence | None = None  # unknown for a stack sample
    position: int = -1

    @property
    def frames(self) -> Stack:
        return _place(self.call.call_site)[0]

    def is_known_to(self, rank: int) -> bool:
        """Whether that rank has made this call too, at another time."""
        made = self.sequence.distinct_calls(rank) if self.sequence else ()
        return any(same_place(call.call_site, self.call.call_site) for call in made)

    @property
    def group(self) -> Group | None:
        return self.sequence.group if self.sequence else None

    @property
    def kind(self) -> str:
        return self.sequence.kind if self.sequence else "collective"


def _place(call_site: CallSite) -> tuple[Stack, tuple[Branch, ...]]:
    """A logged value is synced far from the `self.log` that asked for it."""
    is_logged = call_site.logged_at and call_site.runs_loop
    return (call_site.logged_at, call_site.logged_branches) if is_logged else (call_site.frames, call_site.branches)


def _branches(call_site: CallSite) -> dict[tuple, Branch]:
    frames, branches = _place(call_site)
    return {(frames[each.depth].file, each.line, each.offset): each for each in branches}


def sides_at(sequence: OpSequence, position: int) -> list[Side]:
    def place(call: Call) -> object:
        call_site = call.call_site
        return (
            call_site.frames[:3],
            call_site.route,
            call_site.key,
            call_site.module,
            call_site.labels,
            call_site.state,
            call.signature.operation,
        )

    return [Side(ranks, call, sequence, position) for ranks, call in wording.fold(sequence.by_rank(position), place)]


def own_branches(side: Side, others: Iterable[CallSite]) -> list[Branch]:
    """Those that this side has taken and the calls at `others` have not, innermost first."""
    theirs = {(key, branch.jumped) for call_site in others for key, branch in _branches(call_site).items()}
    return [branch for key, branch in _branches(side.call.call_site).items() if (key, branch.jumped) not in theirs]


def own_tests(side: Side, *others: CallSite) -> list[Branch]:
    """The same without loops. A test inside a loop that the others have left does not keep them from the call."""
    own = own_branches(side, others)
    outside = max((at + 1 for at, branch in enumerate(own) if branch.is_loop), default=0)
    return own[outside:] or [branch for branch in own if not branch.is_loop]


def in_opposite_arms(one: Side, other: Side) -> bool:
    mine, theirs = _branches(one.call.call_site), _branches(other.call.call_site)
    return any(mine[key].jumped != theirs[key].jumped for key in mine.keys() & theirs.keys())


def most_suspicious(sides: list[Side]) -> Side:
    return max(sides, key=lambda side: _suspicion(side, next(each for each in sides if each is not side)))


def _suspicion(side: Side, other: Side) -> tuple[bool, ...]:
    """How much this side looks like the one that does something extra, the strongest evidence first."""
    call_site, own, is_known = (
        side.call.call_site,
        own_branches(side, [other.call.call_site]),
        side.is_known_to(other.ranks[0]),
    )
    in_loop, passes = (
        any(branch.is_loop for branch in own),
        side.sequence.passes.get(side.ranks[0]) if side.sequence else None,
    )
    is_conditional = any(not branch.is_loop for branch in own)
    here, there = side.frames[:1], other.frames[:1]
    return (
        # It is in a hook, and the other in the framework's own code.
        other.call.call_site.runs_loop and here != there and side.frames[-1:] == other.frames[-1:] != here,
        bool(own) and _is_behind(side, other),
        # It is still in a pass over its data that the other has ended.
        in_loop and is_known and passes is not None and side.position not in passes,
        is_conditional and not is_known,
        in_loop,
        is_conditional,
        bool(call_site.key or call_site.metric or call_site.purpose not in ("", "step")),
        call_site.purpose == "step",
        here < there,
    )


def _is_behind(side: Side, other: Side) -> bool:
    """Whether it is at an earlier line of a function that both are in, with no loop that could turn the order round."""
    mine, theirs = _branches(side.call.call_site), _branches(other.call.call_site)
    if any(mine[key].is_loop for key in mine.keys() & theirs.keys()) or side.call.call_site.runs_loop:
        return False
    for one, another in zip(side.frames[::-1], other.frames[::-1], strict=False):
        if one != another:
            return (one.file, one.function) == (another.file, another.function) and one.line < another.line
    return False
