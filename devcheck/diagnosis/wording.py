"""Phrases that findings share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from .lines import Call, Group
from .matching import carried
from .records import Spot

T = TypeVar("T")

MOST_RUNS, MOST_VALUES = 6, 4

PURPOSES = {
    "ddp-backward": "DDP's gradient all-reduce in backward",
    "ddp-buffers": "DDP's buffer broadcast in forward",
    "ddp-forward": "DDP's bucket broadcast in forward",
    "ddp-init": "DDP's constructor",
    "sync-batchnorm": "SyncBatchNorm's exchange of statistics",
    "fsdp-gather": "FSDP's parameter all-gather",
    "fsdp-reduce": "FSDP's gradient reduce-scatter in backward",
}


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


def called(spot: Spot) -> str:
    """The user's call, such as `compute()`."""
    name = spot.entry.rpartition(".")[2] if spot.metric or spot.purpose == "save" else spot.entry
    return f"`{name}()`" if name else ""


def activity(call: Call, group: Group | None = None) -> str:
    """A noun phrase for the operation that a collective is part of."""
    spot, signature = call.spot, call.signature
    operation = f"`{signature.operation}()`"
    if spot.key:
        text = f"the sync of the logged value `{spot.key}`"
    elif spot.metric:
        text = f"the sync of {carried(spot)}"
    elif spot.purpose in PURPOSES:
        text = PURPOSES[spot.purpose]
    elif signature.operation in ("send", "recv"):
        peer = "any rank" if signature.peer is None else f"rank {signature.peer}"
        text = f"{operation} {'to' if signature.operation == 'send' else 'from'} {peer}"
        text += f" with tag {signature.tag}" if signature.tag else ""
    elif signature.operation == "connect":
        text = f"{called(spot) or 'a call'}, the first use of an NCCL group"
    elif spot.purpose == "step":
        text = f"{operation} in another training step"
    elif runs_whole_loop(spot) and spot.within:
        text = f"{operation} in `{spot.within}`"
    else:
        text = called(spot) or operation
    if group and group is not group.world.whole and signature.operation not in ("send", "recv"):
        text += f" {'for' if signature.operation == 'new_group' else 'on the group of'} {_members(group)}"
    return text


def _members(group: Group) -> str:
    return group.world.remember(("members", group), lambda: ranks(group.members))


def runs_whole_loop(spot: Spot) -> bool:
    """The user's line only starts a framework's loop, and says little about any one collective in it."""
    return spot.entry.endswith(("Trainer.fit", "Trainer.validate", "Trainer.test", "Trainer.predict", "Trainer.train"))


def doing(call: Call, group: Group | None = None) -> str:
    """A verb phrase for the same, in the plural."""
    spot = call.spot
    if spot.key:
        return f"sync the logged value `{spot.key}`"
    if spot.metric:
        return f"sync {carried(spot)}" + (f" in {called(spot)}" if spot.entry and not runs_whole_loop(spot) else "")
    if spot.purpose == "step":
        return "run another training step"
    return f"{'run' if spot.purpose in PURPOSES else 'call'} {activity(call, group)}"
