"""How a check makes itself known, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct

from ..model.failures.deaths import Death
from ..model.job import Job
from ..model.scripts import Scripts
from ..model.waits.proof import StuckWait
from ..model.world import Collective, World
from .findings import Finding

F = TypeVar("F", bound=Callable[..., Any])


class Stage(IntEnum):
    """The order of findings in a report, from the most likely root cause on."""

    DISAGREEMENT = 0
    WAIT = 1
    FAILURE = 2
    WRONG_MODEL = 3
    WASTE = 4
    NOTE = 5


@dataclass(eq=False)
class Conclusion:
    """A finding with what it rests on. A check that has nothing to add yields the bare finding."""

    finding: Finding
    world: World | None = None
    collective: Collective | None = None  # the first that went wrong
    waits: Mapping[int, StuckWait] = field(default_factory=dict)  # that were never answered, by rank
    rests_on_waits: bool = False  # it holds only for as long as the world's standstill does
    death: Death | None = None  # the first that it is about, if it is about how ranks failed
    # It is not reported: the command has gone on from it, or it is a limit of the virtual GPUs.
    excuse: Literal["", "survived", "limit"] = ""
    supersedes: tuple[str, ...] = ()  # more checks than its own check does


class Check(NamedTuple):
    name: str  # its function's
    run: Callable[[Any], Iterable[Finding | Conclusion]]
    is_per_world: bool
    stage: Stage
    supersedes: tuple[str, ...]
    is_last_resort: bool


class CrashCause(NamedTuple):
    explain: Callable[[list[Death], Scripts], Finding | None]
    supersedes: tuple[str, ...]


class Checked(Struct):
    """What the checks for silent faults have compared across ranks."""

    replicas: int = 0  # of data-parallel models
    steps: int = 0  # of their optimizers; a sample of them is compared, and the last
    batches: int = 0
    omitted: list[str] = []  # what was not compared, and why


CHECKS: dict[str, Check] = {}
CRASH_CAUSES: list[CrashCause] = []
COVERAGE: list[Callable[[Job, Checked], None]] = []


def check(stage: Stage, supersedes: Iterable[str] = (), last_resort: bool = False) -> Callable[[F], F]:
    """For a function of a `WorldView`.

    Where it finds something, the checks that it `supersedes` are not run on that world. A `last_resort` is run only
    where no other check has found an error.
    """
    return _registering(True, stage, tuple(supersedes), last_resort)


def job_check(stage: Stage, supersedes: Iterable[str] = (), last_resort: bool = False) -> Callable[[F], F]:
    """The same for a function of a `JobView`. It supersedes in every world, and is superseded from any."""
    return _registering(False, stage, tuple(supersedes), last_resort)


def _registering(is_per_world: bool, stage: Stage, supersedes: tuple[str, ...], last_resort: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        if function.__name__ in CHECKS:
            raise ValueError(f"two checks are named {function.__name__}")
        CHECKS[function.__name__] = Check(function.__name__, function, is_per_world, stage, supersedes, last_resort)
        return function

    return register


def crash_cause(supersedes: Iterable[str] = ()) -> Callable[[F], F]:
    """For a function that says more than `rank-crash` about ranks that died in the same way, or gives None."""

    def register(function: F) -> F:
        CRASH_CAUSES.append(CrashCause(function, tuple(supersedes)))
        return function

    return register


def coverage(function: F) -> F:
    """For a function that adds to the last line of a run what its check has compared, and what it could not."""
    COVERAGE.append(function)
    return function
