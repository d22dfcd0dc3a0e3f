"""Phrases that findings share."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from ..frameworks.registry import ACTIVITIES
from ..model.matching import Call, carried
from ..model.waits.delays import Place
from ..model.world import Group, Operation
from ..protocol.values import CallSite, Failure

T = TypeVar("T")

MOST_RUNS, MOST_VALUES = 6, 4
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def ranks(numbers: Iterable[int]) -> str:
    """`rank 0`, `ranks 1-63`, `ranks 0, 2, 4-7`."""
    ordered = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_RUNS]]
    rest = sum(map(len, runs[MOST_RUNS:]))
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(parts)}" + (f" and {rest} more" if rest else "")


def do(numbers: Iterable[int], verb: str) -> str:
    """`rank 0 waits`, `ranks 0-1 wait`; the rest of `verb` follows its first word."""
    numbers = set(numbers)
    first, space, rest = verb.partition(" ")
    if first == "never":
        return f"{ranks(numbers)} never {_conjugate(rest, len(numbers))}"
    return f"{ranks(numbers)} {_conjugate(first + space + rest, len(numbers))}"


def _conjugate(phrase: str, count: int) -> str:
    verb, space, rest = phrase.partition(" ")
    if count == 1:
        irregular = {"are": "is", "were": "was", "have": "has", "do": "does", "go": "goes"}
        verb = irregular.get(verb) or verb + ("es" if verb.endswith(("ss", "ch", "sh")) else "s")
    return verb + space + rest


def ordinal(number: int) -> str:
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{('es' if noun.endswith('ch') else 's') * (number != 1)}"


def fold(values: Mapping[int, T], key: Callable[[T], Hashable]) -> list[tuple[list[int], T]]:
    """Ranks that agree, together: the fewest first, as the odd one out is the one to look at."""
    folded: dict[Hashable, tuple[list[int], T]] = {}
    for rank, value in sorted(values.items()):
        folded.setdefault(key(value), ([], value))[0].append(rank)
    return sorted(folded.values(), key=lambda side: len(side[0]))


def by_rank(values: Mapping[int, str]) -> str:
    """`5 on rank 0, 4 on ranks 1-3`."""
    folded = sorted(fold(values, str))
    listed = [f"{value} on {ranks(numbers)}" for numbers, value in folded[:MOST_VALUES]]
    return ", ".join(listed) + (", …" if len(folded) > MOST_VALUES else "")


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that differ from the largest side. In a tie there are none."""
    *others, (largest, _) = fold(values, lambda value: value)
    is_tie = bool(others) and len(others[-1][0]) == len(largest)
    return [] if is_tie else [rank for ranks, _ in others for rank in ranks]


def called(call_site: CallSite) -> str:
    """The user's call, such as `compute()`."""
    name = call_site.entry.rpartition(".")[2] if call_site.metric or call_site.purpose == "save" else call_site.entry
    return f"`{name}()`" if name else ""


def activity(call: Call, group: Group | None = None) -> str:
    """A noun phrase for the operation that a collective is part of."""
    call_site, signature = call.call_site, call.signature
    operation = f"`{signature.operation}()`" if signature.operation else "a collective"
    if call_site.key:
        text = f"the sync of the logged value `{call_site.key}`"
    elif call_site.metric:
        text = f"the sync of {carried(call_site)}"
    elif call_site.purpose in ACTIVITIES:
        text = ACTIVITIES[call_site.purpose] + f" for `{call_site.module}`" * bool(call_site.module)
    elif signature.operation in ("send", "recv"):
        peer = "any rank" if signature.peer is None else f"rank {signature.peer}"
        text = f"{operation} {'to' if signature.operation == 'send' else 'from'} {peer}"
        text += f" with tag {signature.tag}" if signature.tag else ""
    elif signature.operation == "connect":
        text = f"{called(call_site) or 'a call'}, the first use of an NCCL group"
    elif call_site.purpose == "step":
        text = f"{operation} in another training step"
    elif call_site.runs_loop and call_site.within:
        text = f"{operation} in `{call_site.within}`"
    else:
        text = called(call_site) or operation
    is_subgroup = group and group is not group.world.whole and not group.has_others
    if group and is_subgroup and signature.operation not in ("send", "recv"):
        text += f" {'for' if signature.operation == 'new_group' else 'on the group of'} {_members(group)}"
    return text


def _members(group: Group) -> str:
    return group.world.remember(("members", group), lambda: ranks(group.members))


def doing(call: Call, group: Group | None = None) -> str:
    """A verb phrase for the same, in the plural."""
    call_site = call.call_site
    if call_site.key:
        return f"sync the logged value `{call_site.key}`"
    if call_site.metric:
        return f"sync {carried(call_site)}" + (
            f" in {called(call_site)}" if call_site.entry and not call_site.runs_loop else ""
        )
    if call_site.purpose == "step":
        return "run another training step"
    return f"{'run' if call_site.purpose in ACTIVITIES else 'call'} {activity(call, group)}"


def headline(failure: Failure) -> str:
    first_line = _COLOUR.sub("", failure.message).strip().partition("\n")[0]
    text = first_line if len(first_line) <= 200 else first_line[:200] + "…"
    return f"{failure.type}: {text}" if text else failure.type


def operation(awaited: Operation) -> str:
    return activity(awaited.call, awaited.sequence.group) if awaited.call else "a collective"


def place(where: Place, past: bool = False) -> str:
    """What a rank does there, to follow its number."""
    is_, has, waits = ("was", "had", "waited") if past else ("is", "has", "waits")
    if where.operation:
        return f"{waits} in {operation(where.operation)}"
    return {
        "unstarted": f"{has} not been started",
        "exited": f"{has} exited",
        "unreported": f"{has} not reported yet",
        "last-seen": "was last seen here",
        "silent": "was last seen here; it is stopped, or holds the GIL",
        "running": f"{is_} in `{where.function}()`" if where.function else f"{is_} here",
    }[where.kind]
