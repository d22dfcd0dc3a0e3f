"""Each command's arguments. A command imports its workflow when it runs, which keeps `--help` and `list` quick."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import DevcheckError
from . import options


class ScenarioPath(str, Enum):
    buggy = "buggy"
    fixed = "fixed"


class Format(str, Enum):
    md = "md"
    html = "html"
    json = "json"
    junit = "junit"


def list_scenarios() -> None:
    """List the built-in scenarios."""
    from ..workflows.scenarios.scenario import built_in

    scenarios = built_in()
    width = max(len(scenario.name) for scenario in scenarios)
    for scenario in scenarios:
        print(f"{scenario.name:<{width}}  {scenario.settings.summary}")


def _complete_scenario(start: str) -> list[str]:
    from ..workflows.scenarios.scenario import built_in

    return [each.name for each in built_in() if each.name.startswith(start)]


def run(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME...]", autocompletion=_complete_scenario, help="Built-in scenarios, or folders of your own."
        ),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Run every built-in scenario.")] = False,
    ranks: Annotated[int | None, typer.Option(metavar="N", min=1, max=8, help="Ranks or GPUs.  [default: 2]")] = None,
    path: Annotated[ScenarioPath | None, typer.Option(metavar="buggy|fixed", help="Run only this path.")] = None,
    virtual: Annotated[
        bool | None, typer.Option("--virtual/--real", help="Which GPUs.  [default: real ones where there are enough]")
    ] = None,
    original: Annotated[bool, typer.Option("--original", help="Run on the releases that had the bug.")] = False,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Run a scenario's buggy and fixed paths.

    Both are compared with the result of a single process.
    """
    options.require_linux()
    from ..workflows.scenarios import scenario
    from ..workflows.scenarios.command import run_scenarios

    if every == bool(names):
        raise DevcheckError("name the scenarios or pass --all, one of the two: `devcheck list` shows them")
    scenarios = scenario.built_in() if every else [scenario.find(name) for name in dict.fromkeys(names or [])]
    paths = [path.value] if path else ["buggy", "fixed"]
    raise typer.Exit(run_scenarios(scenarios, ranks, paths, virtual, original, out, json_file))


def watch(
    command: options.Command = None,
    virtual_gpus: options.VirtualGpus = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="End the job once every rank has taken N optimizer steps.")
    ] = None,
    timeout: options.Timeout = None,
    grace: options.Grace = 30,
    stall_after: options.StallAfter = 60,
    stop_after: options.StopAfter = None,
    strict: options.Strict = False,
    ignore: options.Ignore = None,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Run any command, unmodified, and diagnose it."""
    options.require_linux()
    from ..workflows.watch import watch

    limits = options.limits(timeout, grace, stall_after, ignore, virtual_gpus, stop_after, steps)
    raise typer.Exit(watch(command or [], limits, strict, out, json_file))


def compare(
    command: options.Command = None,
    virtual_gpus: options.VirtualGpus = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Compare so many optimizer steps.")] = 30,
    baseline: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="One process to compare with.  [default: the job's command]")
    ] = None,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Find whether a job computes what one process would."""
    options.require_linux()
    import shlex

    from ..supervisor.policy import Limits
    from ..workflows.comparing.command import compare

    try:
        words = None if baseline is None else shlex.split(baseline)
    except ValueError as error:
        raise DevcheckError(f"cannot read the command of --baseline: {error}") from None
    raise typer.Exit(compare(command or [], words, Limits(virtual_gpus=virtual_gpus, steps=steps), out, json_file))


def attach(
    pid: Annotated[int, typer.Argument(metavar="PID", min=1, max=2**22, help="Of the launcher, or of any rank.")],
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Diagnose a job that already hangs."""
    options.require_linux()
    from ..workflows.attach import attach

    attach(pid, out, json_file)


def triage(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Logs, dumps, folders of them, or - for stdin.")
    ],
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Find the cause in the logs and dumps of a job that has died."""
    options.require_linux()
    from ..workflows.triaging.command import triage

    triage(paths, out, json_file)


def probe(json_file: options.JsonFile = None) -> None:
    """Show the GPUs, their processes and the versions."""
    options.require_linux()
    from ..workflows.probe import probe

    probe(json_file)


def report(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN...]", help="A run's folder or file, or one for each node.  [default: the latest]"),
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", metavar="md|html|json|junit", help="[default: by the name of FILE, or md]"),
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="[default: stdout]")] = None,
) -> None:
    """Write a saved run as a redacted report."""
    from ..workflows.report import report

    report(runs or [], form.value if form else None, output)


def explain(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="[CODE]", autocompletion=options.complete_code, help="Such as deadlock.  [default: list the codes]"
        ),
    ] = None,
) -> None:
    """Say what a finding means, and how to fix it."""
    from ..workflows.explain import explain

    explain(code)


def bisect(
    package: Annotated[str, typer.Argument(metavar="PACKAGE", help="Such as torchmetrics.")],
    span: Annotated[str, typer.Argument(metavar="OLD..NEW", help="Such as 1.0.0..1.9.0.")],
    command: options.Command = None,
    virtual_gpus: options.VirtualGpus = None,
    timeout: options.Timeout = None,
    grace: options.Grace = 30,
    stall_after: options.StallAfter = 60,
    stop_after: options.StopAfter = None,
    strict: options.Strict = False,
    ignore: options.Ignore = None,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Find the release that changes a command's outcome."""
    options.require_linux()
    from ..workflows.bisection import bisect

    limits = options.limits(timeout, grace, stall_after, ignore, virtual_gpus, stop_after)
    bisect(package, span, command or [], limits, strict, out, json_file)
