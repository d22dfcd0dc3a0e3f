"""What stack samples alone suggest about a job. Without records, nothing here is proved."""

import re
from typing import NamedTuple

from . import wording
from .divergence import skipped_finding
from .findings import Finding, finding
from .lines import Call
from .records import Signature, Spot, Stack
from .sides import Side, most_suspicious
from .source import Sources
from .stalls import MOST_STACKS
from .world import World

NO_PROOF = "this is evidence, not proof: it rests on stacks that did not move for a second"

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/|/devcheck/(agent|virtual)/|^<")
_PLUMBING = re.compile(r"/(torch|strategies|utilities|utils)/")
_COLLECTIVE = re.compile(
    r"(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|gather|scatter|reduce|barrier|monitored_barrier"
    r"|send|recv|init_process_group|new_group)(_\w+)?"
)


class Sighting(NamedTuple):
    frames: Stack  # all of them, innermost first
    still: bool
    peer: int | None = None  # of its send or receive
    names_group: bool = False  # its collective was given one

    @property
    def users(self) -> Stack:
        return tuple(frame for frame in self.frames if not _LIBRARY.search(frame.file))

    @property
    def text(self) -> str:
        return "\n".join(f'File "{file}", line {line}, in {function}' for file, line, function in reversed(self.frames))

    @property
    def call(self) -> Call | None:
        """The collective that the rank is in."""
        below = self.frames[: self.frames.index(self.users[0])] if self.users else self.frames
        in_c10d = [frame.function for frame in below if frame.file.endswith("distributed_c10d.py")]
        named = next((match for name in reversed(in_c10d) if (match := _COLLECTIVE.fullmatch(name))), None)
        functions = [frame.function for frame in below]
        if named:
            syncs_metric = "_sync_dist" in functions
            entry = "compute" if syncs_metric else next(name for name in reversed(functions) if "wrap" not in name)
            within = next((frame.function for frame in below if not _PLUMBING.search(frame.file)), "")
            spot = Spot(self.users, entry, within, metric="a metric" * syncs_metric)
            return Call(Signature(named[1], peer=self.peer), spot)
        purpose = {"_engine_run_backward": "ddp-backward", "_distributed_broadcast_coalesced": "ddp-buffers"}
        found = purpose.get(functions[0]) if functions and self.still else None
        return Call(Signature("all_reduce"), Spot(self.users, purpose=found)) if found else None

    @staticmethod
    def folded(sightings: "dict[int, Sighting]") -> "list[tuple[list[int], Sighting]]":
        return wording.fold(sightings, lambda sighting: sighting)


def evidence_finding(sightings: dict[int, Sighting], sources: Sources, whole_job: bool) -> list[Finding]:
    if not any(each.still and each.call for each in sightings.values()) and not all(
        each.still for each in sightings.values()
    ):
        return []
    folded = Sighting.folded(sightings)
    world = World(("", 0), "", len(sightings))
    line = world.line(world.whole, "collective", tuple(sightings))
    sides = [Side(ranks, call, line) for ranks, each in folded if each.still and (call := each.call)]
    operations = {side.call.signature.operation for side in sides}
    # Backward may be a long computation, and one collective on every rank may be a slow one.
    all_wait = whole_job and len(sides) == len(folded) and any(not side.call.spot.purpose for side in sides)
    # Several ranks in a collective on a named group may be all of its members, and it may only be slow.
    all_wait = all_wait and not any(len(ranks) > 1 and each.names_group for ranks, each in folded)
    if all_wait and operations & {"send", "recv"} and operations != {"send", "recv"}:
        return [_stacks("deadlock", "every rank waits, and no send meets its receive", folded, sources)]
    if (
        all_wait
        and len(operations) > 1
        and not operations & {"send", "recv"}
        or (all_wait and len(sides) > 1 and _apart(sides))
    ):
        if sides[0].frames == sides[1].frames:
            return [_stacks("collective-mismatch", "the ranks wait in different collectives", folded, sources)]
        extra = most_suspicious(sides)
        return [skipped_finding(extra, [side for side in sides if side is not extra], [NO_PROOF], sources)]
    summary = ", ".join(f"{wording.do(side.ranks, 'wait')} in {wording.activity(side.call)}" for side in sides[-2:])
    summary = summary or "no rank moves"
    others = set(sightings).difference(*(side.ranks for side in sides))
    summary += f", and {wording.do(others, 'are')} in no collective" if others and sides else ""
    return [_stacks("stall", summary, folded, sources)]


def _apart(sides: list[Side]) -> bool:
    return len({(side.call.spot.metric, side.call.spot.purpose) for side in sides}) > 1


def _stacks(code: str, summary: str, folded: list[tuple[list[int], Sighting]], sources: Sources) -> Finding:
    sites = []
    for ranks, sighting in sorted(folded, key=lambda side: side[1].call is not None)[:MOST_STACKS]:
        label = f"waits in {wording.activity(sighting.call)}" if sighting.call else "stands still"
        sites.append(sources.site(ranks, sighting.users, label if sighting.still else "is running"))
    outside = [rank for ranks, sighting in folded if sighting.call is None for rank in ranks]
    blamed = outside if any(sighting.call for _, sighting in folded) else []
    return finding(
        code,
        summary,
        "run it again under `devcheck watch`, which sees each collective",
        sites,
        [NO_PROOF],
        blamed=blamed,
    )
