"""`duplicate-data`: data-parallel ranks train on the same batches."""

from collections.abc import Iterator

from ...model.job import Job
from ...model.samples import Comparison
from ...model.views import WorldView
from ...protocol.training import BatchRecord
from ...protocol.values import Stack
from .. import wording
from ..findings import Code, Finding
from ..registry import Checked, Stage, check, coverage

DUPLICATE_DATA = Code("duplicate-data", "warning")
CONVINCING = 3  # equal samples from the start; at the end of a job one fewer will do
CONVINCING_LATER = 8  # equal samples since the ranks last differed


class Batches(Comparison, of=(BatchRecord,)):
    def __init__(self) -> None:
        self.compared = 0
        self._has_differed = False
        self._begin_again()

    def _begin_again(self) -> None:
        self._twins: list[list[int]] | None = None  # ranks that have had the same batch in each sample since then
        self._first: dict[int, BatchRecord] = {}
        self._varied: set[int] = set()
        self._length = 0

    def compare(self, by_rank: dict[int, BatchRecord]) -> None:
        self.compared += 1
        alike: dict[tuple, list[int]] = {}
        for at, ranks in enumerate([list(by_rank)] if self._twins is None else self._twins):
            for rank in by_rank.keys() & set(ranks):
                alike.setdefault((at, by_rank[rank].digest, by_rank[rank].loaded), []).append(rank)
        self._twins = [
            sorted(same) for ranks in alike.values() for same in _by_targets(by_rank, ranks) if len(same) > 1
        ]
        if not self._twins:
            # A forward without a backward, such as a check of shapes, trains nothing.
            self._has_differed |= any(each.has_backward for each in by_rank.values())
            self._begin_again()
            return
        self._first, self._length = self._first or by_rank, self._length + 1
        self._varied.update(
            rank for rank, first in self._first.items() if rank in by_rank and by_rank[rank].digest != first.digest
        )

    def twins(self, is_final: bool) -> dict[tuple[int, ...], Stack]:
        """Sets of ranks whose batches are equal, and are not simply constant."""
        needed = CONVINCING_LATER if self._has_differed else CONVINCING - is_final
        twins = self._twins or [] if self._length >= needed else []
        return {tuple(ranks): self._first[ranks[0]].frames for ranks in twins if ranks[0] in self._varied}


def _by_targets(by_rank: dict[int, BatchRecord], ranks: list[int]) -> list[list[int]]:
    """Equal inputs may have other targets, and then the losses differ. But so do they with dropout."""
    has_noise = len({by_rank[rank].output for rank in ranks}) > 1 or by_rank[ranks[0]].output is None
    if has_noise and by_rank[ranks[0]].loaded is not None:
        return [ranks]
    by_loss: dict[int | None, list[int]] = {}
    for rank in ranks:
        by_loss.setdefault(by_rank[rank].loss, []).append(rank)
    return list(by_loss.values())


@check(Stage.WASTE)
def duplicate_batches(view: WorldView) -> Iterator[Finding]:
    # Sequence-parallel ranks are given one batch, split it inside the model, and trade its parts.
    teams = [set(group.members) for group in view.world.groups.values() if group.trades]
    found = (
        each for _, model in reversed(view.models) for each in model.comparison(Batches).twins(view.is_final).items()
    )
    alike = {ranks: frames for ranks, frames in found if not any(team.issuperset(ranks) for team in teams)}
    if not alike:
        return
    twins, *others = sorted(alike)
    summary = f"{wording.ranks(twins)} train on the same batches"
    if others:
        summary += f", and so do {wording.ranks(others[0])}" + ", among others" * (len(others) > 1)
    help = "give each rank its own share: use a `DistributedSampler`, or shard or seed an iterable dataset by rank"
    notes = ["their inputs were identical at each step that was sampled from here on, so the extra ranks add nothing"]
    every_twin = {rank for ranks in alike for rank in ranks}
    blamed = every_twin if len(every_twin) < len(view.world.ranks) else set()
    yield DUPLICATE_DATA(summary, help, [view.scripts.site(list(twins), alike[twins])], notes, blamed=blamed)


@coverage
def count_batches(job: Job, checked: Checked) -> None:
    counts = [model.comparison(Batches).compared for model in job.models]
    checked.batches = sum(counts)
    checked.omitted += ["the batches of a model whose inputs were not seen"] * (0 in counts)
