"""Lines up the ranks' samples of a data-parallel model, and hands them to the comparisons that checks declare."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..protocol.training import Sample

MOST_INCOMPLETE = 2_048

C = TypeVar("C", bound="Comparison")


class Comparison:
    """Sees each sample once, as all ranks have it, and keeps only what its check needs. There is one for each model."""

    def __init_subclass__(cls, of: tuple[type[Sample], ...]) -> None:
        for kind in of:
            _COMPARISONS.setdefault(kind, []).append(cls)

    def compare(self, by_rank: dict[int, Any]) -> None:
        raise NotImplementedError


_COMPARISONS: dict[type[Sample], list[type[Comparison]]] = {}


@dataclass
class TrainedModel:
    is_sharded: bool = False
    is_exempt: bool = False
    _comparisons: dict[type, Any] = field(default_factory=dict)
    _incomplete: dict[tuple, dict[int, Sample]] = field(default_factory=dict)

    def comparison(self, kind: type[C]) -> C:
        if kind not in self._comparisons:
            self._comparisons[kind] = kind()
        return self._comparisons[kind]

    def add(self, rank: int, sample: Sample, observed: int) -> None:
        """`observed` is the number of ranks whose records are read."""
        key = (type(sample), sample.series, sample.count)
        by_rank = self._incomplete.setdefault(key, {})
        by_rank[rank] = sample
        if len(by_rank) >= max(2, observed):
            complete = dict(sorted(self._incomplete.pop(key).items()))
            for kind in _COMPARISONS.get(type(sample), ()):
                self.comparison(kind).compare(complete)
        elif len(self._incomplete) > MOST_INCOMPLETE:
            del self._incomplete[next(iter(self._incomplete))]

    def ranks_ahead(self, kind: type[Sample]) -> list[int]:
        """Those with a sample of this kind that some other rank has not matched yet."""
        return sorted({rank for key, by_rank in self._incomplete.items() if key[0] is kind for rank in by_rank})
