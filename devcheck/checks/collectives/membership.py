"""`collective-mismatch` before the first collective: ranks that disagree on who is in a group."""

from collections.abc import Iterator

from ...model.matching import Call
from ...model.scripts import Scripts
from ...model.views import WorldView
from ...model.waits.disputes import collide, creators, sizes_differ
from ...model.world import World
from .. import wording
from ..findings import Finding
from ..registry import Stage, check
from .mismatches import COLLECTIVE_MISMATCH


@check(Stage.DISAGREEMENT, supersedes=["lasting_clashes", "clashes_passed", "crashes", "endless_waits", "timeouts"])
def disputed_members(view: WorldView) -> Iterator[Finding]:
    if found := _dispute(view.world, view.scripts):
        yield found


def _dispute(world: World, scripts: Scripts) -> Finding | None:
    if sizes_differ(world):
        by_rank = world.whole.meeting.by_rank(0)
        told = {rank: (call, f"world_size={world.sizes[rank]}") for rank, call in by_rank.items()}
        return _finding("init_process_group", told, "pass the same `world_size` on every rank", scripts)
    for groups in world.namesakes.values():
        if len(groups) > 1 and collide(groups):
            told = {
                rank: (call, f"ranks={list(group.members)}")
                for group in groups
                for rank, call in creators(group).items()
            }
            help = "call `new_group()` once for each group, on every rank of the job and in the same order"
            return _finding("new_group", told, help, scripts)
    return None


def _finding(function: str, told: dict[int, tuple[Call, str]], help: str, scripts: Scripts) -> Finding:
    folded = wording.fold(told, lambda each: each[1])[:6]
    phrases = ", and ".join(wording.do(ranks, f"pass `{value}`") for ranks, (_, value) in folded[:3])
    sites = [scripts.site(ranks, call.call_site.frames, value) for ranks, (call, value) in folded]
    blamed = wording.minority({rank: value for rank, (_, value) in told.items()})
    return COLLECTIVE_MISMATCH(f"the ranks disagree in `{function}()`: {phrases}", help, sites, blamed=blamed)
