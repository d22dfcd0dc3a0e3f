"""`devcheck watch`: one command of the user's under supervision."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..errors import DevcheckError
from ..report.run import Outcome, Run
from . import folder
from .signals import Signals
from .supervision import Limits, Supervision
from .tree import agent_environment
from .watchdog import Listener


def require(command: list[str]) -> None:
    if not command:
        raise DevcheckError("no command to watch: write it after `--`, as in `devcheck watch -- python train.py`")
    if shutil.which(command[0]) is None:
        script = command[0].endswith(".py") and os.path.isfile(command[0])
        why = "is not executable" if os.path.exists(command[0]) else "was not found"
        raise DevcheckError(f"the command {command[0]} {why}" + (f": try `python {command[0]}`" if script else ""))


def watch(
    run: Run,
    command: list[str],
    run_folder: Path,
    limits: Limits,
    signals: Signals,
    listener: Listener | None,
    environment: Mapping[str, str] = os.environ,
) -> Outcome:
    records = run_folder / "records"
    records.mkdir(0o700)
    supervision = Supervision(records, os.getcwd(), limits, signals, meets_nodes=True)
    try:
        root = signals.spawn(command, agent_environment(records, limits.virtual_gpus, environment))
    except OSError as error:
        raise DevcheckError(f"cannot run {command[0]}: {error.strerror}") from None

    def save_so_far() -> None:
        run.outcome = supervision.outcome()
        with contextlib.suppress(DevcheckError):  # the last save reports it
            folder.save(run_folder, run)

    return supervision.follow([root], listener, save_so_far)
