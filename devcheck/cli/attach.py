from typing import Annotated

import typer

from . import options


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", min=1, max=2**22, help="Of the launcher, or of any rank.")],
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Diagnose a job that already hangs and was not started by devcheck."""
    options.require_linux()
    options.require_writable(json_file)
    from ..report.terminal import Terminal
    from ..supervisor import folder
    from ..supervisor.attach import examine

    run, terminal = folder.new_run("attach", []), Terminal()
    run.environment = {}  # devcheck's own says nothing about that job
    run.outcome, run.finished = examine(pid, run), True
    for finding in run.outcome.findings:
        terminal.found(finding)
    run_folder = folder.create(out)
    folder.save(run_folder, run)
    terminal.conclude(run.outcome, folder.shown(run_folder), attached=True)
    options.publish(json_file, run)
