"""What the two runs of `devcheck compare` report: norms and evaluation values, and no sample or weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .encoding import Record
from .values import Stack

Caveat = Literal[
    # What was switched off or left out.
    "dropout",
    "batch-norm",
    "loss-scale",
    "workers",
    "padding",
    "full",
    # What could not be made the same.
    "batch-statistics",
    "draw",
    "samples",
    "weights",
    "parameters",
]


@dataclass
class CaveatRecord(Record, kind="caveat", is_lasting=True):
    caveat: Caveat
    detail: str
    step: int


class Measure(NamedTuple):
    """Norms, as text since JSON has no NaN."""

    name: str
    job: str
    baseline: str
    difference: str
    noise: str = "0"  # a difference that rounding alone can make


@dataclass
class ComparedRecord(Record, kind="compared"):
    step: int  # of all optimizers together, from 0
    optimizer: int
    frames: Stack
    backward_at: Stack
    gradients: Sequence[Measure]
    updates: Sequence[Measure] = ()
    buffers: Sequence[Measure] = ()
    rates: Sequence[float] = ()
    own_rates: Sequence[float] = ()  # the baseline's
    is_narrow: bool = False  # something computes in less than float32
    has_same_inputs: bool = True


@dataclass
class EvaluatedRecord(Record, kind="evaluated"):
    step: int  # so many were taken before
    name: str
    job: Sequence[str]
    baseline: Sequence[str]
    frames: Stack
    is_narrow: bool
    is_logged: bool = False  # under this name; or else it is that of a metric's class
    is_approximate: bool = False
