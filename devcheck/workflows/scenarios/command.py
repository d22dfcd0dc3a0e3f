"""`devcheck run`: some scenarios, one after another, as one saved run."""

import contextlib
from pathlib import Path

from ...report.terminal import Terminal
from ...supervisor import folder
from ...supervisor.foreground import Foreground
from .. import output
from .launcher import Interrupted
from .runs import ScenarioRunner
from .scenario import Scenario


def run_scenarios(
    scenarios: list[Scenario],
    ranks: int | None,
    paths: list[str],
    virtual: bool | None,
    original: bool,
    out: Path | None,
    json_file: Path | None,
) -> int:
    """Gives the exit status."""
    output.require_writable(json_file)
    run_folder, saved = folder.create(out), folder.new_run("run", [])
    terminal, interruption = Terminal(), 0
    try:
        with (
            contextlib.closing(Foreground()) as foreground,
            terminal.progress() as progress,
            contextlib.closing(ScenarioRunner(run_folder, foreground, progress, terminal.say, virtual)) as runner,
        ):
            for each in scenarios:
                folder.save(run_folder, saved)
                start = runner.run_original if original else runner.run
                saved.scenarios.append(start(each, ranks or max(2, each.settings.min_ranks), paths))
                terminal.scenario(saved.scenarios[-1])
        saved.finished = True
    except Interrupted as interrupted:
        interruption = 128 + interrupted.number
    if len(saved.scenarios) > 1:
        terminal.table(saved.scenarios)
    output.publish(json_file, saved)
    folder.save(run_folder, saved)
    terminal.say(f"{'interrupted; ' if interruption else ''}saved in {folder.shown(run_folder)}")
    statuses = {result.status for result in saved.scenarios}
    return interruption or (1 if "failed" in statuses else 2 if statuses == {"skipped"} else 0)
