"""Follows each series of samples across the ranks of a group, keeping only what a finding needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .records import BatchRecord, DecisionRecord, Sample, StepRecord, WeightsRecord

MOST_OPEN_ROWS = 512
RELATIVE_NOISE = 1e-4  # ranks that evaluate the same data may differ by rounding


@dataclass
class Series:
    rows: int = 0
    _open: dict[int, dict[int, Any]] = field(default_factory=dict)

    @property
    def ranks_ahead(self) -> list[int]:
        """Those with a sample that some other rank has not matched yet."""
        return sorted({rank for row in self._open.values() for rank in row})

    def add(self, rank: int, sample: Sample, observed: int) -> None:
        row = self._open.setdefault(sample.count, {})
        row[rank] = sample
        if len(row) >= max(2, observed):
            self.rows += 1
            self.compare(dict(sorted(self._open.pop(sample.count).items())))
        elif len(self._open) > MOST_OPEN_ROWS:
            del self._open[next(iter(self._open))]

    def compare(self, row: dict[int, Any]) -> None:
        raise NotImplementedError


def differing(row: Mapping[int, WeightsRecord], aspect: str) -> list[str]:
    """The parameters whose digests differ between the ranks that step them."""
    seen: dict[str, set[int]] = {}
    for sample in row.values():
        for name, digest in zip(sample.names, getattr(sample, aspect), strict=False):
            seen.setdefault(name, set()).add(digest)
    return [name for name, digests in seen.items() if len(digests) > 1]


@dataclass
class Steps(Series):
    last_equal: int | None = None
    onset: dict[int, StepRecord] | None = None
    lasts: bool = False  # a later step began with the difference still there
    healed: bool = False  # so something averages the replicas, as in local SGD

    def compare(self, row: dict[int, StepRecord]) -> None:
        if differing(row, "before"):
            self.onset, self.lasts = self.onset or row, True
            return
        self.healed = self.healed or (
            self.lasts and not all(each.wrapped and each.synced for each in (self.onset or row).values())
        )
        self.onset, self.lasts = row if differing(row, "after") else None, False
        if self.onset is None:
            self.last_equal = next(iter(row.values())).count


@dataclass
class Weights(Series):
    apart: list[dict[int, WeightsRecord]] = field(default_factory=list)  # the rows since they last agreed

    def compare(self, row: dict[int, WeightsRecord]) -> None:
        self.apart = [*self.apart, row] if differing(row, "before") else []


@dataclass
class Batches(Series):
    twins: list[list[int]] | None = None  # ranks that have had the same batch every time
    first: dict[int, BatchRecord] = field(default_factory=dict)
    varied: set[int] = field(default_factory=set)

    def compare(self, row: dict[int, BatchRecord]) -> None:
        self.first = self.first or row
        self.varied.update(
            rank for rank in row.keys() & self.first.keys() if row[rank].digest != self.first[rank].digest
        )
        split: dict[tuple, list[int]] = {}
        for at, ranks in enumerate([list(row)] if self.twins is None else self.twins):
            for rank in row.keys() & set(ranks):
                split.setdefault((at, row[rank].digest, row[rank].loaded), []).append(rank)
        self.twins = [sorted(ranks) for ranks in split.values() if len(ranks) > 1]


@dataclass
class Decisions(Series):
    split: dict[int, DecisionRecord] | None = None

    def compare(self, row: dict[int, DecisionRecord]) -> None:
        first, *others = (float(sample.value) for sample in row.values())
        alike = (math.isclose(first, other, rel_tol=RELATIVE_NOISE) or repr(first) == repr(other) for other in others)
        if self.split is None and not all(alike):
            self.split = row


SERIES: dict[type, type[Series]] = {
    StepRecord: Steps,
    WeightsRecord: Weights,
    BatchRecord: Batches,
    DecisionRecord: Decisions,
}
