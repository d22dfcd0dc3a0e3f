"""Ranks that disagree on who is in a group."""

from ..matching import Call
from ..world import Group, World


def is_disputed(group: Group) -> bool:
    """Whether ranks that disagree on its members meet in the making of this group."""
    world, namesakes = group.world, group.world.namesakes[group.name]
    key = ("disputed", world, group.name)
    return world.remember(key, lambda: sizes_differ(world) or (len(namesakes) > 1 and collide(namesakes)))


def has_made_another(group: Group, rank: int) -> bool:
    """Whether this rank has used the group's number for one with other members."""
    namesakes = group.world.namesakes[group.name]
    makers = group.world.remember(
        ("makers", group.world, group.name), lambda: {rank: each for each in namesakes for rank in each.meeting.calls}
    )
    return makers.get(rank, group) is not group


def sizes_differ(world: World) -> bool:
    return len(set(world.sizes.values())) > 1


def creators(group: Group) -> dict[int, Call]:
    return group.meeting.by_rank(0)


def collide(groups: list[Group]) -> bool:
    """torch numbers groups as they are made. Under one number, groups of one rank each do no harm."""
    shared = [group for group in groups if len(group.members) > 1 and set(creators(group)) & set(group.members)]
    elsewhere = (
        rank
        for group in shared
        for other in groups
        if other is not group
        for rank in creators(other)
        if rank in group.members
    )
    # A split tells groups apart by their members, and not by that number.
    return sum(not group.is_split for group in shared) > 1 or next(elsewhere, None) is not None
