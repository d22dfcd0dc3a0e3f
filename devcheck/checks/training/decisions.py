"""`unsynced-metric`: a value that differs by rank steers the training."""

import math
from collections.abc import Iterator

from ...model.samples import Comparison
from ...model.scripts import Scripts
from ...model.views import WorldView
from ...protocol.training import DecisionRecord
from ...protocol.values import Drives
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, check

UNSYNCED_METRIC = Code("unsynced-metric", "warning")
RELATIVE_NOISE = 1e-4  # ranks that evaluate the same data may differ by rounding

_DRIVES: dict[Drives, str] = {
    "early-stopping": "early stopping",
    "checkpoint": "the choice of checkpoint",
    "schedule": "the learning-rate schedule",
}


class Decisions(Comparison, of=(DecisionRecord,)):
    def __init__(self) -> None:
        self.splits: dict[
            tuple[Drives, str], dict[int, DecisionRecord]
        ] = {}  # the first, by what it drives and its key

    def compare(self, by_rank: dict[int, DecisionRecord]) -> None:
        first, *others = by_rank.values()
        values = ((float(first.value), float(other.value)) for other in others if other.value != first.value)
        if not all(math.isclose(*pair, rel_tol=RELATIVE_NOISE) for pair in values):
            self.splits.setdefault((first.drives, first.key), by_rank)

    @property
    def splits_schedule(self) -> bool:
        return any(drives == "schedule" for drives, _ in self.splits)


@check(Stage.WRONG_MODEL)
def differing_decisions(view: WorldView) -> Iterator[Finding]:
    by_key: dict[object, list[dict[int, DecisionRecord]]] = {}
    for split in (split for _, model in view.models for split in model.comparison(Decisions).splits.values()):
        first = next(iter(split.values()))
        by_key.setdefault(first.key or first.frames[:1], []).append(split)
    return (_finding(same, view.scripts) for same in by_key.values())


def _finding(splits: list[dict[int, DecisionRecord]], scripts: Scripts) -> Finding:
    by_rank, first = splits[0], next(iter(splits[0].values()))
    drives = " and ".join(dict.fromkeys(_DRIVES[next(iter(split.values())).drives] for split in splits))
    values = wording.by_rank({rank: f"{float(sample.value):.6g}" for rank, sample in by_rank.items()})
    what = f"`{first.key}`" if first.key else "the value passed to `ReduceLROnPlateau.step()`"
    help = "log it with `sync_dist=True`" if first.key else "average it over the ranks first, with `all_reduce`"
    site = scripts.site(list(by_rank), first.logged_at or first.frames)
    blamed = wording.minority({rank: f"{float(sample.value):.4g}" for rank, sample in by_rank.items()})
    return UNSYNCED_METRIC(f"{what} drives {drives}, and differs by rank: {values}", help, [site], blamed=blamed)
