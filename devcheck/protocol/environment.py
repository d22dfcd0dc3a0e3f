"""The environment variables that devcheck sets for a job, and those in which launchers tell a rank its place."""

from __future__ import annotations

from collections.abc import Mapping

RECORDS, SYSTEM, VIRTUAL_GPUS, ROUND = "DEVCHECK_RECORDS", "DEVCHECK_SYSTEM", "DEVCHECK_VIRTUAL_GPUS", "DEVCHECK_ROUND"
STEPS = "DEVCHECK_STEPS"
RUNNER = "DEVCHECK_RUNNER"  # the pytest plugin has set this
MOST_VIRTUAL_GPUS = 64
# Of `compare`: which of its runs this is, where they leave values for each other and how many, and whether the baseline
# is the job's own command.
SIDE, EXCHANGE, MOST_BYTES, IS_DERIVED = (f"DEVCHECK_{each}" for each in ("SIDE", "EXCHANGE", "MOST_BYTES", "DERIVED"))
_TEST = "PYTEST_CURRENT_TEST"

# No other variable is recorded.
RECORDED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    ROUND,
    _TEST,
)


def number_in(variables: Mapping[str, str], *names: str) -> int | None:
    """The first of them that is a number."""
    return next((int(variables[name]) for name in names if variables.get(name, "").isdecimal()), None)


def rank_in(variables: Mapping[str, str], by_scheduler: bool = False) -> int | None:
    """A scheduler numbers its tasks, and a task may be a launcher or a shell: ask for that only of a likely rank."""
    return number_in(variables, "RANK", "LOCAL_RANK", *["SLURM_PROCID", "OMPI_COMM_WORLD_RANK"] * by_scheduler)


def local_rank_in(variables: Mapping[str, str]) -> int | None:
    return number_in(variables, "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def test_in(variables: Mapping[str, str]) -> str:
    """pytest names the running test and its phase here, and the test's children inherit that."""
    return variables.get(_TEST, "").rpartition(" (")[0]
