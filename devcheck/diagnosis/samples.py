"""Follows each series of samples across the ranks of a group, keeping only what a finding needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .records import BatchRecord, DecisionRecord, EndRecord, Sample, Stack, StepRecord, WeightsRecord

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
    steps: int = 0  # that every rank has made, as far as is known
    last_equal: int | None = None
    onset: dict[int, StepRecord] | None = None  # the first step since which the replicas have differed
    lasts: bool = False  # they still did at a later step, or at the end
    are_averaged: bool = False  # they have come together after steps with gradients of their own, as in local SGD
    late: "Parting | None" = None

    def compare(self, row: dict[int, Any]) -> None:
        first = next(iter(row.values()))
        if isinstance(first, EndRecord):
            self._compare_ends(row)
            return
        self.steps, self.late = first.count + 1, None
        is_apart = bool(differing(row, "after"))
        if is_apart and differing(row, "before"):
            self.onset, self.lasts = self.onset or row, True
            return
        self._come_together()
        self.onset, self.last_equal = (row, self.last_equal) if is_apart else (None, first.count)

    def _come_together(self) -> None:
        self.are_averaged |= bool(self.onset and differing(self.onset, "gradients"))
        self.onset, self.lasts = None, False

    def _compare_ends(self, row: dict[int, EndRecord]) -> None:
        self.steps = min(each.steps for each in row.values())
        is_seen = all(each.names for each in row.values())
        are_equal, exchanged = is_seen and not differing(row, "before"), any(each.exchanged for each in row.values())
        # Ranks that all load one checkpoint are equal too, and have thrown away what the others had learnt.
        if are_equal and (exchanged or not self.lasts):
            self._come_together()
        elif self.onset:
            self.lasts |= is_seen or not exchanged
        elif is_seen or not exchanged:
            self.late = _parting(row)


class Parting(NamedTuple):
    """Replicas that differ after their last steps, and did not at the last step that was sampled."""

    name: str
    step: int
    digests: dict[int, int]
    frames: Stack


def _parting(row: dict[int, EndRecord]) -> Parting | None:
    by_glimpse: dict[tuple[str, int], dict[int, int]] = {}
    for rank, end in row.items():
        for glimpsed, digest in zip(end.glimpsed, end.glimpses, strict=True):
            by_glimpse.setdefault(glimpsed, {})[rank] = digest
    apart = [(step, name) for (name, step), digests in by_glimpse.items() if len(set(digests.values())) > 1]
    if not apart:
        return None
    step, name = min(apart)
    return Parting(name, step, by_glimpse[name, step], next(iter(row.values())).frames)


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
        self.twins = [sorted(same) for ranks in split.values() for same in _by_targets(row, ranks) if len(same) > 1]


def _by_targets(row: dict[int, BatchRecord], ranks: list[int]) -> list[list[int]]:
    """Equal inputs may have other targets, and then the losses differ. But so do they with dropout."""
    has_noise = len({row[rank].output for rank in ranks}) > 1 or row[ranks[0]].output is None
    if has_noise and row[ranks[0]].loaded is not None:
        return [ranks]
    by_loss: dict[int | None, list[int]] = {}
    for rank in ranks:
        by_loss.setdefault(row[rank].loss, []).append(rank)
    return list(by_loss.values())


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
    EndRecord: Steps,
    WeightsRecord: Weights,
    BatchRecord: Batches,
    DecisionRecord: Decisions,
}
