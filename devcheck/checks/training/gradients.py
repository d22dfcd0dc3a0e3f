"""`stale-optimizer` and `unused-parameter`: gradients and the parameters that should get them do not meet."""

import re
from collections.abc import Iterator, Sequence

from ...model.failures.deaths import Death
from ...model.scripts import Scripts
from ...model.views import WorldView
from ...protocol.training import StaleRecord
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, check, crash_cause

STALE_OPTIMIZER, UNUSED_PARAMETER = Code("stale-optimizer", "warning"), Code("unused-parameter", "error")
# DDP's own words, and Lightning's for the first.
_UNUSED, _TWICE = "parameters that were not used in producing", "Expected to mark a variable ready only once"
_LISTED = re.compile(r"Parameters which did not receive grad for rank \d+: ((?:\S+,\s+)*\S+)")  # in its debug mode


def _listed(names: Sequence[str], count: int = 0) -> str:
    return ", ".join(f"`{name}`" for name in names) + f" and {count - len(names)} more" * (count > len(names))


@check(Stage.WRONG_MODEL)
def stale_optimizers(view: WorldView) -> Iterator[Finding]:
    if by_rank := view.records(StaleRecord):
        first = by_rank[min(by_rank)][0]
        share = "all" if first.count == first.held else f"{first.count:,}"
        summary = f"the optimizer steps parameters that the model no longer uses: {share} of its {first.held:,}"
        note = f"no optimizer steps those that have taken their place, such as {_listed(first.untrained)}"
        when = "sharding it" if first.is_sharded else "replacing its layers"
        site = view.scripts.site(list(by_rank), first.frames)
        yield STALE_OPTIMIZER(summary, f"build the optimizer from the model after {when}", [site], [note], blamed=[])


@crash_cause(supersedes=["diverging_replicas"])  # DDP has averaged nothing in that step
def unready_parameters(deaths: list[Death], scripts: Scripts) -> Finding | None:
    first = min(deaths, key=lambda death: death.process.assigned_rank or 0)
    said = " ".join(text for text, origin in first.failure.chain if origin != "program") if first.failure else ""
    if not first.failure or not (_UNUSED in said or _TWICE in said):
        return None
    is_twice, ranks = _TWICE in said, [death.process.assigned_rank or 0 for death in deaths]
    record = first.process.trouble.unready
    record = record if record and record.is_twice == is_twice else None
    listed = re.findall(r"[^\s,]+", told[1]) if (told := _LISTED.search(said)) else []
    names = _listed(record.names, record.count) if record else _listed(listed[:3], len(listed)) or "a parameter"
    sites = [scripts.site(ranks, first.failure.frames, "DDP raised its error here")]
    if record and record.frames:
        sites.insert(is_twice, scripts.site(ranks, record.frames, f"made `{record.names[0]}`"))
    if is_twice:
        summary = f"{names} got a gradient twice in one step on {wording.ranks(ranks)}, and DDP takes one"
        help = "run one `backward()` for each forward, and checkpoint activations with `use_reentrant=False`"
    else:
        summary = f"{names} got no gradient in a step on {wording.ranks(ranks)}, and DDP waited for one"
        help = "freeze what the loss never uses, with `requires_grad_(False)`, or set `find_unused_parameters=True`"
    return UNUSED_PARAMETER(summary, help, sites, blamed=ranks)
