"""Whether the members' calls in one collective agree, by each operation's own rules."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..protocol.values import CallSite, Signature

REAL_NCCL = "real nccl"  # as a backend's name; virtual GPUs serve NCCL by gloo


class Call(NamedTuple):
    signature: Signature
    call_site: CallSite


class Conflict(NamedTuple):
    aspect: str  # operation, subject, root, dtype, size, shape or reduction
    fatal: bool  # the backend cannot be expected to complete it
    values: dict[int, str]  # by rank


def same_place(one: CallSite, other: CallSite, depth: int = 3) -> bool:
    """The same line, reached through the same callers as far as `depth` frames."""
    return (one.frames[:depth], one.route, subject(one)) == (other.frames[:depth], other.route, subject(other))


def subject(call_site: CallSite) -> tuple[str, str, str]:
    return call_site.key, call_site.metric, call_site.state


def are_other_metrics(one: CallSite, other: CallSite) -> bool:
    """Whether each rank has the other's metric too, as a different one than it syncs itself."""
    mine, theirs = set(one.labels), set(other.labels)
    return (
        mine.isdisjoint(theirs) and not mine.isdisjoint(other.other_labels) and not theirs.isdisjoint(one.other_labels)
    )


def conflict(by_rank: Mapping[int, Call], members: tuple[int, ...], backend: str) -> Conflict | None:
    if len(by_rank) < 2:
        return None
    signatures = {rank: call.signature for rank, call in by_rank.items()}
    if {signature.operation for signature in signatures.values()} == {"send", "recv"}:
        return _transfer_conflict(signatures, backend)
    if operations := _differing(signatures, lambda each: each.operation):
        return Conflict("operation", not _barrier_passes_for_all_reduce(signatures, backend), operations)
    roots = _differing(signatures, lambda each: f"root {each.root}")
    sizes = _size_conflict(signatures, members)
    uneven = any(each.gives or each.takes for each in signatures.values())
    unequal_bytes = sizes if uneven else _differing(signatures, lambda each: str(each.count * each.item_bytes))
    dtypes = _differing(signatures, lambda each: each.dtype)
    told = {rank: each for rank, each in signatures.items() if each.reduction}
    for aspect, values in (
        ("subject", _subject_conflict(by_rank)),
        ("root", roots),
        ("dtype", dtypes),
        ("size", sizes),
        ("shape", _shape_conflict(signatures)),
        ("reduction", _differing(told, lambda each: each.reduction)),
    ):
        if values:
            return Conflict(aspect, bool(roots or unequal_bytes), values)
    return None


def _differing(signatures: Mapping[int, Signature], value: Callable[[Signature], str]) -> dict[int, str]:
    values = {rank: value(signature) for rank, signature in signatures.items()}
    return values if len(set(values.values())) > 1 else {}


def _barrier_passes_for_all_reduce(signatures: Mapping[int, Signature], backend: str) -> bool:
    """NCCL's barrier is an all-reduce of one float."""
    return backend == REAL_NCCL and all(
        each.operation == "barrier" or (each.operation == "all_reduce" and each.count * each.item_bytes == 4)
        for each in signatures.values()
    )


def _subject_conflict(by_rank: Mapping[int, Call]) -> dict[int, str]:
    call_sites = {rank: call.call_site for rank, call in by_rank.items()}
    # A part that one rank does not know, or a collective that it makes by hand, contradicts nothing.
    keys, classes, states = (len(set(part) - {""}) > 1 for part in zip(*map(subject, call_sites.values()), strict=True))
    labelled = list({call_site.labels: call_site for call_site in call_sites.values() if call_site.labels}.values())
    if keys or classes or any(are_other_metrics(labelled[0], other) for other in labelled[1:]):
        names = {rank: carried(call_site) for rank, call_site in call_sites.items()}
        is_told_apart = len(set(names.values())) > 1
        others = {rank for rank, call_site in call_sites.items() if labelled and call_site.labels != labelled[0].labels}
        return {rank: "another " * (rank in others and not is_told_apart) + name for rank, name in names.items()}
    return {rank: carried(call_site, with_state=True) for rank, call_site in call_sites.items()} if states else {}


def carried(call_site: CallSite, with_state: bool = False) -> str:
    name = (
        f"`{call_site.key or call_site.name or call_site.metric}`"
        if call_site.key or call_site.metric
        else "something else"
    )
    return f"the state `{call_site.state}` of {name}" if with_state and call_site.state else name


def shape_text(signature: Signature) -> str:
    return f"shape {signature.shape}"


def _size_conflict(signatures: Mapping[int, Signature], members: tuple[int, ...]) -> dict[int, str]:
    if not any(each.gives or each.takes for each in signatures.values()):
        if not _differing(signatures, lambda each: str(each.count)):
            return {}
        return _differing(signatures, shape_text) or _differing(signatures, lambda each: f"{each.count} elements")
    index = {rank: at for at, rank in enumerate(members)}
    for giver, giving in signatures.items():
        for taker, taking in signatures.items():
            given, taken = _part(giving.gives, index[taker], giving), _part(taking.takes, index[giver], taking)
            if given != taken and giver != taker:
                return {giver: f"{given} elements for rank {taker}", taker: f"room for {taken} from rank {giver}"}
    return {}


def _part(parts: tuple[int, ...], at: int, signature: Signature) -> int:
    return parts[at] if at < len(parts) else signature.count


def _shape_conflict(signatures: Mapping[int, Signature]) -> dict[int, str]:
    """A flat view of the same elements is legal. (2, 3) against (3, 2) combines unrelated ones."""
    layouts = {
        tuple(size for size in each.shape if size != 1)
        for each in signatures.values()
        if each.operation in ("all_reduce", "all_gather", "reduce", "gather") and each.count and not each.takes
    }
    transposed = len({len(layout) for layout in layouts}) < len(layouts)
    return _differing(signatures, shape_text) if transposed else {}


def _transfer_conflict(signatures: Mapping[int, Signature], backend: str) -> Conflict | None:
    sent, received = sorted(signatures.values(), key=lambda each: each.operation, reverse=True)
    too_much = sent.count * sent.item_bytes > received.count * received.item_bytes
    if sent.dtype != received.dtype:
        return Conflict("dtype", too_much, _differing(signatures, lambda each: each.dtype))
    if sent.count != received.count:  # gloo fills the start of a larger buffer, and leaves the rest as it was
        return Conflict("size", too_much or backend != "gloo", _differing(signatures, shape_text))
    return None
