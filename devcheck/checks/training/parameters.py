"""Follows whether a model's parameters are the same on every rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...model.samples import Comparison
from ...protocol.training import EndRecord, StepRecord, WeightsRecord
from ...protocol.values import Stack

MOST_OPTIMIZERS = 64  # a program may make a new one for each batch


def differing(by_rank: Mapping[int, WeightsRecord], digests: Callable[[Any], Sequence[int]]) -> list[str]:
    """The parameters whose digests differ between the ranks that have them."""
    seen: dict[str, set[int]] = {}
    for sample in by_rank.values():
        for name, digest in zip(sample.names, digests(sample), strict=False):
            seen.setdefault(name, set()).add(digest)
    return [name for name, values in seen.items() if len(values) > 1]


def before(sample: WeightsRecord) -> Sequence[int]:
    return sample.before


def after(sample: StepRecord) -> Sequence[int]:
    return sample.after


def gradients(sample: StepRecord) -> Sequence[int]:
    return sample.gradients


class Parting(NamedTuple):
    """Replicas that differ after their last steps, and did not at the last step that was sampled."""

    name: str
    step: int
    digests: dict[int, int]
    frames: Stack


@dataclass
class Steps:
    """Those of one optimizer."""

    count: int = 0  # that every rank has made, as far as is known
    last_equal: int | None = None
    onset: dict[int, StepRecord] | None = None  # the first step since which the replicas have differed
    lasts: bool = False  # they still did at a later step, or at the end
    are_averaged: bool = False  # they have come together after steps with gradients of their own, as in local SGD
    late: Parting | None = None

    def step(self, by_rank: dict[int, StepRecord]) -> None:
        number = next(iter(by_rank.values())).count
        self.count, self.late, is_apart = number + 1, None, bool(differing(by_rank, after))
        if is_apart and differing(by_rank, before):
            self.onset, self.lasts = self.onset or by_rank, True
            return
        self._come_together()
        self.onset, self.last_equal = (by_rank, self.last_equal) if is_apart else (None, number)

    def other_step(self, by_rank: dict[int, StepRecord]) -> None:
        """A step of another optimizer, which may begin with these parameters equal again."""
        if self.onset and set(differing(self.onset, after)) <= set(next(iter(by_rank.values())).names) - set(
            differing(by_rank, before)
        ):
            self._come_together()

    def end(self, by_rank: dict[int, EndRecord]) -> None:
        self.count = min(each.steps for each in by_rank.values())
        is_seen, exchanged = (
            all(each.names for each in by_rank.values()),
            any(each.exchanged for each in by_rank.values()),
        )
        # Ranks that all load one checkpoint are equal too, and have thrown away what the others had learnt.
        if is_seen and not differing(by_rank, before) and (exchanged or not self.lasts or self._is_undone(by_rank)):
            self._come_together()
        elif self.onset:
            self.lasts |= is_seen or not exchanged
        elif is_seen or not exchanged:
            self.late = _parting(by_rank)

    def _is_undone(self, by_rank: dict[int, EndRecord]) -> bool:
        """Whether the parameters are back to what they were before the replicas parted."""
        end, onset = next(iter(by_rank.values())), next(iter((self.onset or {}).values()))
        return set(zip(onset.names, onset.before, strict=True)) <= set(zip(end.names, end.before, strict=True))

    def _come_together(self) -> None:
        self.are_averaged |= bool(self.onset and differing(self.onset, gradients))
        self.onset, self.lasts = None, False


def _parting(by_rank: dict[int, EndRecord]) -> Parting | None:
    by_glimpse: dict[tuple[str, int], dict[int, int]] = {}
    for rank, end in by_rank.items():
        for glimpsed, digest in zip(end.glimpsed, end.glimpses, strict=True):
            by_glimpse.setdefault(glimpsed, {})[rank] = digest
    apart = [(step, name) for (name, step), digests in by_glimpse.items() if len(set(digests.values())) > 1]
    if not apart:
        return None
    step, name = min(apart)
    return Parting(name, step, by_glimpse[name, step], next(iter(by_rank.values())).frames)


class Parameters(Comparison, of=(WeightsRecord, StepRecord, EndRecord)):
    def __init__(self) -> None:
        self.optimizers: dict[str, Steps] = {}
        self.apart: list[dict[int, WeightsRecord]] = []  # the first forwards, since the replicas last agreed
        self.is_compared = False
        self._forgotten_steps = 0

    @property
    def steps(self) -> int:
        return self._forgotten_steps + sum(each.count for each in self.optimizers.values())

    def compare(self, by_rank: dict[int, Any]) -> None:
        self.is_compared, first = True, next(iter(by_rank.values()))
        if type(first) is WeightsRecord:
            self.apart = [*self.apart, by_rank] if differing(by_rank, before) else []
            return
        own = self.optimizers.setdefault(first.series, Steps())
        if isinstance(first, EndRecord):
            own.end(by_rank)
            return
        for steps in self.optimizers.values():
            steps.step(by_rank) if steps is own else steps.other_step(by_rank)
        if len(self.optimizers) > MOST_OPTIMIZERS:  # the first may hold the onset
            self._forgotten_steps += self.optimizers.pop(list(self.optimizers)[1]).count
