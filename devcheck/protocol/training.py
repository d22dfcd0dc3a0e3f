"""Records of data-parallel training. They hold digests, and none of the user's data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .encoding import Record
from .values import Drives, Stack


@dataclass
class PassRecord(Record, kind="pass"):
    """A DataLoader has given the first batch of a pass over its data."""


@dataclass
class PassEndRecord(Record, kind="pass-end"):
    """The process has left such a pass, in which it trained."""

    number: int  # among those
    batches: int
    frames: Stack


@dataclass
class ReplicaRecord(Record, kind="replica", is_lasting=True):
    """A model is trained data-parallel."""

    group: int
    model: int  # its number within the group
    is_sharded: bool = False
    is_exempt: bool = False  # only in records of version 1, whose agent gave up on some models


@dataclass
class Sample(Record):
    """The `count`th of a series, to compare with the same one of the group's other ranks."""

    group: int
    model: int
    series: str  # tells this series from the others of its kind
    count: int
    frames: Stack


@dataclass
class BatchRecord(Sample, kind="batch"):
    """Digests of one forward."""

    digest: int = 0  # of the model's inputs,
    loaded: int | None = None  # of what a DataLoader gave last,
    output: int | None = None  # of the model's output,
    loss: int | None = None  # and of what `backward()` began at
    has_backward: bool = True


@dataclass
class WeightsRecord(Sample, kind="weights"):
    """At one of the first forwards. Its count is the number of collectives in the group so far."""

    names: Sequence[str]
    before: Sequence[int] = ()  # a digest for each name


@dataclass
class StepRecord(WeightsRecord, kind="step"):
    """Around a step of an optimizer."""

    after: Sequence[int] = ()
    gradients: Sequence[int] = ()
    unreduced: Sequence[int] = ()  # the positions of the parameters that DDP does not know to train
    rates: Sequence[float] = ()
    wrapped: bool = True  # a forward went through DDP since the last step
    synced: bool = True  # the last one was outside `no_sync`
    unsynced_at: Stack = ()  # or else it was here
    hooked: bool = False  # DDP has a communication hook
    forwards: int = 0  # through DDP, so far


@dataclass
class EndRecord(WeightsRecord, kind="end"):
    """After an optimizer's last step. The program may have changed the parameters since, but not the glimpses."""

    steps: int = 0
    glimpsed: Sequence[tuple[str, int]] = ()  # a parameter, and the step after which a few of its elements were copied
    glimpses: Sequence[int] = ()  # a digest for each
    exchanged: bool = False  # collectives since the last step were large enough to have averaged the parameters


@dataclass
class DecisionRecord(Sample, kind="decision"):
    """A value that steers training."""

    drives: Drives
    key: str
    value: str = ""  # as text, since JSON has no NaN
    logged_at: Stack = ()


@dataclass
class ShuffleRecord(Record, kind="shuffle", is_lasting=True):
    """A pass of a shuffling `DistributedSampler`, whose batches were trained on."""

    series: int  # passes of one model over data of one length
    order: int  # a digest of the seed of its permutation
    first: Sequence[int]  # a digest of each part of the first batch, or 0 if it cannot be read,
    second: Sequence[int]  # and of the second
    frames: Stack


class Column(NamedTuple):
    """Something in a data set that has an entry for each sample."""

    name: str
    kind: Literal["split", "data", "numbers"]  # the indices of a `Subset`; text or floats; integers
    ordered: int  # digests
    unordered: int


@dataclass
class SharingRecord(Record, kind="sharing", is_lasting=True):
    """A `DistributedSampler` shares out a data set among all ranks."""

    series: str  # the same on each rank for the same sampler
    order: int | None  # the seed of its first permutation, if it shuffles
    columns: Sequence[Column]
    frames: Stack
    split_at: Stack = ()


@dataclass
class StaleRecord(Record, kind="stale", is_lasting=True):
    """An optimizer holds parameters that are in no model, and the model has gradients that no optimizer takes."""

    count: int  # of those that it holds in vain
    held: int
    untrained: Sequence[str]
    is_sharded: bool
    frames: Stack


@dataclass
class UnreadyRecord(Record, kind="unready", is_lasting=True):
    """DDP has raised an error about parameters that got no gradient, or got one twice."""

    names: Sequence[str]
    count: int
    is_twice: bool
    frames: Stack  # where the first one's layer was made
