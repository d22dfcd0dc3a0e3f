"""The branches that a frame has taken to be where it is.

They are read from the code object that is running, so no name, missing file or later edit can change them.
"""

from __future__ import annotations

import bisect
import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple

from ...frameworks.registry import FRAMEWORKS
from ...protocol.values import Branch
from .. import stacks

MOST_DEPTH = 8  # of the user's frames
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_RANK_GUARDS = tuple(module for each in FRAMEWORKS for module in each.rank_guards)
_RAISING = ("RAISE_VARARGS", "RERAISE")


class _Fork(NamedTuple):
    at: int
    target: int
    line: int
    is_loop: bool


class _Flow:
    """The instructions of one code object. A jump back to a loop's head counts as one to that loop's end."""

    def __init__(self, code: CodeType) -> None:
        listing = dis.Bytecode(code)
        instructions = list(listing)
        self.offsets = [each.offset for each in instructions]
        starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
        lines = [starts[bisect.bisect(starts, (each, float("inf"))) - 1][1] for each in self.offsets]
        jumps = {at: self.index(each.argval) for at, each in enumerate(instructions) if each.opcode in _JUMPS}
        heads = {target for at, target in jumps.items() if target <= at}
        head_lines = {lines[head] for head in heads if instructions[head].opname != "FOR_ITER"}
        self.successors: list[list[int]] = []
        self.forks: list[_Fork] = []
        for at, instruction in enumerate(instructions):
            name, target = instruction.opname, jumps.get(at)
            ends = name in _RAISING or name in ("RETURN_VALUE", "RETURN_CONST")
            always_jumps = name.startswith("JUMP") and "_IF_" not in name
            following = [at + 1] * (not ends and not always_jumps)
            if target is not None and target <= at:
                while instructions[target].opname == "EXTENDED_ARG":
                    target += 1
                target = max(jumps[target] if instructions[target].opname == "FOR_ITER" else 0, at + 1)
            if target is not None and (name == "FOR_ITER" or "_IF_" in name):
                is_while = at + 1 in heads and instructions[at + 1].opname != "FOR_ITER" or lines[at] in head_lines
                self.forks.append(_Fork(at, target, lines[at], name == "FOR_ITER" or is_while))
            self.successors.append(following + ([] if target is None else [target]))
        returns = {at for at, each in enumerate(instructions) if each.opname.startswith("RETURN_")}
        self.survives = self.leading_to(returns | {at for at, target in jumps.items() if target <= at})
        for entry in getattr(listing, "exception_entries", ()):
            self.successors[self.index(entry.start)].append(self.index(entry.target))

    def index(self, offset: int) -> int:
        return max(0, bisect.bisect(self.offsets, offset) - 1)

    def leading_to(self, goals: set[int]) -> set[int]:
        found = set(goals)
        for at in range(max(goals, default=0), -1, -1):
            if not found.isdisjoint(self.successors[at]):
                found.add(at)
        return found


_flow = functools.lru_cache(maxsize=256)(_Flow)


@functools.lru_cache(maxsize=4096)
def _taken(code: CodeType, offset: int) -> list[tuple[int, int, bool, bool]]:
    flow = _flow(code)
    here = flow.index(offset)
    leads_here, found = flow.leading_to({here}), []
    for at, target, line, is_loop in reversed(flow.forks):
        jumped = target in leads_here
        # A test whose other way can only raise is a check, and no choice.
        if at < here and jumped != (at + 1 in leads_here) and (at + 1 if jumped else target) in flow.survives:
            found += [(line, flow.offsets[at], is_loop, jumped)] * (not (is_loop and jumped))
    return found


def taken(users: list[FrameType]) -> tuple[Branch, ...]:
    """Innermost first."""
    found = []
    for depth, frame in enumerate(users[:MOST_DEPTH]):
        found += [Branch(depth, *each) for each in _taken(frame.f_code, frame.f_lasti)]
        if frame.f_back and stacks.module_of(frame.f_back).endswith(_RANK_GUARDS):
            found.append(Branch(depth, frame.f_code.co_firstlineno, -1, False, False))
    return tuple(found)
