from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import DevcheckError
from . import options

if TYPE_CHECKING:
    from ..report.run import Outcome

Command = Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...", help="What to run, unmodified.")]
VirtualGpus = Annotated[int | None, typer.Option(metavar="N", min=1, max=64, help="Run CUDA code on N virtual GPUs.")]
Timeout = Annotated[float | None, options.seconds("End the job after this long.")]
Grace = Annotated[float, options.seconds("How long a job that is told to end may take to save.")]
StallAfter = Annotated[float, options.seconds("Note a wait that lasts this long.")]
StopAfter = Annotated[float | None, options.seconds("End a standstill that lasts this long, even if it has a way out.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="CODE", help="Do not report this finding, or stop for it.")]


def watch(
    command: Command = None,
    virtual_gpus: VirtualGpus = None,
    timeout: Timeout = None,
    grace: Grace = 30,
    stall_after: StallAfter = 60,
    stop_after: StopAfter = None,
    strict: Strict = False,
    ignore: Ignore = None,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Run any command, unmodified, under the watchdog."""
    options.require_linux()
    from ..report.terminal import Terminal
    from ..supervisor import command as watched
    from ..supervisor import folder
    from ..supervisor.signals import Signals
    from ..supervisor.supervision import Limits

    command = command or []
    watched.require(command)
    limits = Limits(timeout, grace, stall_after, known_codes(ignore), virtual_gpus, stop_after)
    options.require_writable(json_file)
    run_folder, run, terminal = folder.create(out), folder.new_run("watch", command), Terminal()
    folder.save(run_folder, run)
    with closing(Signals()) as signals:
        outcome = run.outcome = watched.watch(run, command, run_folder, limits, signals, terminal)
    run.finished = True
    try:
        folder.save(run_folder, run, may_have_vanished=True)
        saved = folder.shown(run_folder)
    except DevcheckError as error:
        outcome.gaps.append(str(error))
        saved = ""
    terminal.conclude(outcome, saved)
    options.publish(json_file, run)
    raise typer.Exit(exit_status(outcome, strict))


def known_codes(codes: list[str] | None) -> frozenset[str]:
    from ..diagnosis.findings import SEVERITIES

    for code in codes or []:
        if code not in SEVERITIES:
            raise DevcheckError(f"no finding has the code {code}: the codes are {', '.join(SEVERITIES)}")
    return frozenset(codes or [])


def exit_status(outcome: "Outcome", strict: bool) -> int:
    if outcome.stopped in ("SIGINT", "SIGTERM"):
        return 130 if outcome.stopped == "SIGINT" else 143
    failing = ("error", "warning") if strict else ("error",)
    if any(finding.severity in failing for finding in outcome.findings):
        return 1
    if outcome.beyond_emulation:
        return 2
    return 1 if outcome.stopped else outcome.status or (2 if outcome.gaps else 0)
