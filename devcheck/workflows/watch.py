"""`devcheck watch`: one command of the user's under supervision."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..checks.outcome import Outcome
from ..errors import DevcheckError
from ..report.run import Run
from ..report.terminal import Terminal
from ..supervisor import folder
from ..supervisor.foreground import Foreground
from ..supervisor.policy import Limits
from ..supervisor.session import Session
from ..supervisor.tree import WholeTree
from ..supervisor.watchdog import Listener
from . import output


def watch(command: list[str], limits: Limits, strict: bool, out: Path | None, json_file: Path | None) -> int:
    """Gives the exit status."""
    require(command)
    output.require_writable(json_file)
    run_folder, run, terminal = folder.create(out), folder.new_run("watch", command), Terminal()
    folder.save(run_folder, run)
    outcome = follow(run, command, run_folder, limits, terminal)
    try:
        folder.save(run_folder, run, may_have_vanished=True)
        saved = folder.shown(run_folder)
    except DevcheckError as error:
        outcome.gaps.append(str(error))
        saved = ""
    terminal.conclude(outcome, saved)
    output.publish(json_file, run)
    return _exit_status(outcome, strict)


def require(command: list[str]) -> None:
    if not command:
        raise DevcheckError("no command to watch: write it after `--`, as in `devcheck watch -- python train.py`")
    if shutil.which(command[0]) is None:
        script = command[0].endswith(".py") and os.path.isfile(command[0])
        why = "is not executable" if os.path.exists(command[0]) else "was not found"
        raise DevcheckError(f"the command {command[0]} {why}" + (f": try `python {command[0]}`" if script else ""))


def follow(
    run: Run,
    command: list[str],
    run_folder: Path,
    limits: Limits,
    listener: Listener | None,
    variables: Mapping[str, str] = os.environ,
) -> Outcome:
    """Runs the command to its end. `run` gets the outcome, and is saved whenever the findings change."""

    def save_so_far() -> None:
        run.outcome = session.outcome()
        with contextlib.suppress(DevcheckError):  # the last save reports it
            folder.save(run_folder, run)

    with contextlib.closing(Foreground()) as foreground:
        session = Session(run_folder, limits, listener, WholeTree(), meets_nodes=True)
        session.on_change = save_so_far
        session.adopt(foreground.spawn(command, session.environment(variables)))
        outcome = foreground.follow(session)
    run.outcome, run.finished = outcome, True
    return outcome


def _exit_status(outcome: Outcome, strict: bool) -> int:
    if outcome.is_interrupted:
        return 130 if outcome.stopped == "SIGINT" else 143
    if outcome.failing(strict):
        return 1
    if outcome.beyond_emulation:
        return 2
    if outcome.stopped == "steps":
        return 2 if outcome.gaps else 0
    return 1 if outcome.stopped else outcome.status or (2 if outcome.gaps else 0)
