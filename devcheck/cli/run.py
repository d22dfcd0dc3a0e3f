from contextlib import closing
from enum import Enum
from typing import Annotated

import typer

from ..errors import DevcheckError
from . import options


class Path(str, Enum):
    buggy = "buggy"
    fixed = "fixed"


def run(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME...", help="Built-in scenarios, or folders of your own.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Run every built-in scenario.")] = False,
    ranks: Annotated[int | None, typer.Option(metavar="N", min=1, max=8, help="Ranks or GPUs.  [default: 2]")] = None,
    path: Annotated[Path | None, typer.Option(help="Run only this path.")] = None,
    virtual: Annotated[
        bool | None, typer.Option("--virtual/--real", help="Which GPUs.  [default: real ones where there are enough]")
    ] = None,
    original: Annotated[bool, typer.Option("--original", help="Run on the releases that had the bug.")] = False,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Run scenarios' buggy and fixed paths, and compare both with the single-process result."""
    options.require_linux()
    from ..report.terminal import Terminal
    from ..supervisor import folder, scenario
    from ..supervisor.launcher import Interrupted
    from ..supervisor.scenario_runs import ScenarioRunner
    from ..supervisor.signals import Signals

    if every == bool(names):
        raise DevcheckError("name the scenarios or pass --all, one of the two: `devcheck list` shows them")
    scenarios = scenario.built_in() if every else [scenario.find(name) for name in dict.fromkeys(names or [])]
    options.require_writable(json_file)
    run_folder, saved = folder.create(out), folder.new_run("run", [])
    terminal, interruption = Terminal(), 0
    try:
        with (
            closing(Signals()) as signals,
            terminal.progress() as progress,
            closing(ScenarioRunner(run_folder, signals, progress, terminal.say, virtual)) as runner,
        ):
            for each in scenarios:
                folder.save(run_folder, saved)
                size = ranks or max(2, each.settings.min_ranks)
                start = runner.run_original if original else runner.run
                saved.scenarios.append(start(each, size, [path.value] if path else ["buggy", "fixed"]))
                terminal.scenario(saved.scenarios[-1])
        saved.finished = True
    except Interrupted as interrupted:
        interruption = 128 + interrupted.number
    if len(saved.scenarios) > 1:
        terminal.table(saved.scenarios)
    options.publish(json_file, saved)
    folder.save(run_folder, saved)
    terminal.say(f"{'interrupted; ' if interruption else ''}saved in {folder.shown(run_folder)}")
    statuses = {result.status for result in saved.scenarios}
    raise typer.Exit(interruption or (1 if "failed" in statuses else 2 if statuses == {"skipped"} else 0))
