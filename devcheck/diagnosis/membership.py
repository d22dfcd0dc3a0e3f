"""`collective-mismatch` before the first collective: ranks that disagree on who is in a group."""

from . import wording
from .findings import Finding, finding
from .lines import Call, Group
from .source import Sources
from .world import World


def membership_finding(world: World, sources: Sources) -> Finding | None:
    if _sizes_differ(world):
        row = world.whole.meeting.row(0)
        told = {rank: (call, f"world_size={world.sizes[rank]}") for rank, call in row.items()}
        return _finding("init_process_group", told, "pass the same `world_size` on every rank", sources)
    for groups in world.namesakes.values():
        if len(groups) > 1 and _collide(groups):
            told = {
                rank: (call, f"ranks={list(group.members)}")
                for group in groups
                for rank, call in _creators(group).items()
            }
            help = "call `new_group()` once for each group, on every rank of the job and in the same order"
            return _finding("new_group", told, help, sources)
    return None


def is_disputed(group: Group) -> bool:
    """Whether ranks that disagree on its members meet in the making of this group."""
    world, namesakes = group.world, group.world.namesakes[group.name]
    key = ("disputed", world, group.name)
    return world.remember(key, lambda: _sizes_differ(world) or (len(namesakes) > 1 and _collide(namesakes)))


def has_made_another(group: Group, rank: int) -> bool:
    """Whether this rank has used the group's number for one with other members."""
    namesakes = group.world.namesakes[group.name]
    makers = group.world.remember(
        ("makers", group.world, group.name), lambda: {rank: each for each in namesakes for rank in each.meeting.calls}
    )
    return makers.get(rank, group) is not group


def _sizes_differ(world: World) -> bool:
    return len(set(world.sizes.values())) > 1


def _creators(group: Group) -> dict[int, Call]:
    return group.meeting.row(0)


def _collide(groups: list[Group]) -> bool:
    """torch numbers groups as they are made. Under one number, groups of one rank each do no harm."""
    shared = [group for group in groups if len(group.members) > 1 and set(_creators(group)) & set(group.members)]
    elsewhere = (
        rank
        for group in shared
        for other in groups
        if other is not group
        for rank in _creators(other)
        if rank in group.members
    )
    return len(shared) > 1 or next(elsewhere, None) is not None


def _finding(function: str, told: dict[int, tuple[Call, str]], help: str, sources: Sources) -> Finding:
    folded = wording.fold(told, lambda each: each[1])[:6]
    phrases = ", and ".join(wording.do(ranks, f"pass `{value}`") for ranks, (_, value) in folded[:3])
    sites = [sources.site(ranks, call.spot.frames, value) for ranks, (call, value) in folded]
    blamed = wording.minority({rank: value for rank, (_, value) in told.items()})
    return finding(
        "collective-mismatch", f"the ranks disagree in `{function}()`: {phrases}", help, sites, blamed=blamed
    )
