"""`devcheck triage`: the cause, from the logs and dumps of a job that has died."""

import resource
from pathlib import Path

from ...report.terminal import Terminal
from ...sources.remains.inputs import read_remains
from ...supervisor import folder
from .. import output
from .verdict import outcome_of

MOST_MEMORY = 8 << 30  # a few bytes of a pickle can ask for any amount


def triage(paths: list[Path], out: Path | None, json_file: Path | None) -> None:
    output.require_writable(json_file)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY if soft < 0 else min(soft, MOST_MEMORY), hard))
    run = folder.new_run("triage", [])
    run.environment = {}  # devcheck's own says nothing about that job
    run.outcome, run.finished = outcome_of(read_remains(paths)), True
    run_folder, terminal = folder.create(out), Terminal()
    folder.save(run_folder, run)
    for finding in run.outcome.findings:
        terminal.found(finding)
    terminal.conclude(run.outcome, folder.shown(run_folder), attached=True)
    output.publish(json_file, run)
