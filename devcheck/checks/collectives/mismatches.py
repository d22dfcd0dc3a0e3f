"""`collective-mismatch`: the ranks mean to do the same thing, and pass what does not fit."""

from ...model.matching import Call, Conflict, are_other_metrics, carried, subject
from ...model.scripts import Scripts
from ...model.world import OpSequence
from .. import wording
from ..findings import Code, Finding
from . import remedies
from .sides import MOST_SIDES, Side

COLLECTIVE_MISMATCH = Code("collective-mismatch", "error")


def mismatch_finding(
    sequence: OpSequence, position: int, conflict: Conflict, notes: list[str], scripts: Scripts
) -> Finding:
    by_rank = sequence.by_rank(position)
    folded = wording.fold(conflict.values, lambda value: value)
    lead = Side(folded[0][0], by_rank[folded[0][0][0]], sequence)
    verb = {"operation": "call `{}()`", "subject": "sync {}", "reduction": "reduce with {}", "root": "name {}"}
    phrases = [wording.do(ranks, verb.get(conflict.aspect, "pass {}").format(value)) for ranks, value in folded[:3]]
    call_site = lead.call.call_site
    if conflict.aspect in ("operation", "subject"):
        summary = f"{phrases[0]} where {' and '.join(phrases[1:])}"
    else:
        what = wording.activity(lead.call, sequence.group)
        if sequence.kind == "channel":
            what = f"a message from rank {sequence.members[0]} to rank {sequence.members[1]}"
        what += f" (state `{call_site.state}`)" if call_site.state else ""
        summary = f"the ranks disagree in {what}: {', and '.join(phrases)}"
    if dimensions := _dimension_counts(by_rank, conflict):
        summary = f"the state `{call_site.state}` of {carried(call_site)} has {dimensions}"
    aspect = conflict.aspect
    modules = wording.fold(by_rank, lambda call: call.call_site.module)
    if len(modules) > 1 and all(call.call_site.module for _, call in modules):
        summary = " where ".join(wording.do(ranks, wording.doing(call)) for ranks, call in modules[:3])
        aspect = "module"
    if longer := _longer_list_state(sequence, position, conflict):
        state = by_rank[longer[0]].call_site.state
        summary = (
            f"the list state `{state}` of {carried(call_site)} has more entries on {wording.ranks(longer)} than on "
        )
        summary, aspect = summary + wording.ranks(set(by_rank) - set(longer)), "entries"
    labelled = {rank: (Side([], by_rank[rank], sequence).frames, value) for rank, value in conflict.values.items()}
    sites = [scripts.site(ranks, *place) for ranks, place in wording.fold(labelled, lambda place: place)[:MOST_SIDES]]
    if not conflict.fatal and sequence.broken_at != position:
        notes = [*notes, "the backend raises no error for this, and combines the data anyway"]
    return COLLECTIVE_MISMATCH(
        summary,
        remedies.for_mismatch(lead.call, aspect),
        sites,
        notes,
        blamed=wording.minority(conflict.values),
    )


def _longer_list_state(sequence: OpSequence, position: int, conflict: Conflict) -> list[int]:
    """The ranks that are still syncing one state of a metric when the others have gone on to the next."""
    by_rank, before = sequence.by_rank(position), sequence.by_rank(position - 1) if position else {}
    first, *others = (call.call_site for call in by_rank.values())
    if conflict.aspect != "subject" or any(
        subject(first)[:2] != subject(other)[:2] or are_other_metrics(first, other) for other in others
    ):
        return []
    return [
        rank
        for rank, call in by_rank.items()
        if rank in before and subject(before[rank].call_site) == subject(call.call_site)
    ]


def _dimension_counts(by_rank: dict[int, Call], conflict: Conflict) -> str:
    """A metric's sync first gathers each state's shape, so a clash there is one in the number of dimensions."""
    calls = by_rank.values()
    gathers_shapes = all(
        call.call_site.state and call.signature.dtype == "int64" and len(call.signature.shape) == 1 for call in calls
    )
    if conflict.aspect != "size" or not gathers_shapes:
        return ""
    folded = wording.fold(by_rank, lambda call: call.signature.count)
    return " and ".join(
        f"{wording.count(call.signature.count, 'dimension')} on {wording.ranks(ranks)}" for ranks, call in folded
    )
