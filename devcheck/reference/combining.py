"""One tree from several, leaf by leaf."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from . import attributes, trees

AtLeaves = Callable[[list[Any], list[int], str], Any]


def combine(nodes: list[Any], at_leaves: AtLeaves, path: str = "tree", who: list[int] | None = None) -> Any:
    """`at_leaves` gets the values at a path, the positions of the trees that have one, and the path.

    A tree that lacks a key, a position or everything (None) is left out there.
    """
    present = [(at, node) for at, node in zip(who or range(len(nodes)), nodes, strict=True) if node is not None]
    parted = [(at, node, trees.children(node)) for at, node in present]
    containers = [(at, node, parts) for at, node, parts in parted if parts is not None]
    values = [(at, node) for at, node, parts in parted if parts is None]
    filled = [container for container in containers if container[2]]
    if len({trees.is_sequence(node) for _, node, _ in filled}) > 1 or (values and filled):
        found = ", ".join(sorted({type(node).__name__ for _, node in present}))
        raise ValueError(f"{path} differs in kind: {found}")
    if values:
        return at_leaves([node for _, node in values], [at for at, _ in values], path)
    if not filled:
        return containers[0][1] if containers else None
    holders, sources = [at for at, _, _ in filled], [node for _, node, _ in filled]
    derived = attributes.derived(sources, path)
    keys = dict.fromkeys(key for _, _, parts in filled for key in parts)
    late = [] if isinstance(sources[0], Mapping) else [key for key in keys if key in derived]

    def merge(key: Any) -> Any:
        return combine([parts.get(key) for _, _, parts in filled], at_leaves, trees.below(path, key), holders)

    made = trees.rebuild(sources[0], {key: merge(key) for key in keys if key not in late})
    for name in sorted({name for node in sources for name in attributes.of(node)} - derived):
        attributes.assign(made, {name: attributes.agreed(sources, name, path)})
    attributes.derive(made, derived)
    for name in late:
        value = getattr(made, name)
        # A number that `__post_init__` gives every instance may be a constant, or a counter that starts there.
        is_fixed = type(value) in (int, float) and all(getattr(node, name) == value for node in sources)
        if is_fixed and not math.isclose(merge(name), value):
            raise ValueError(
                f"{path}.{name} may be reduced, or set by `__post_init__`: "
                "make it an `init=True` field to reduce it, or a property to work it out"
            )
    return made
