import re
from typing import Annotated

import typer

from ..errors import DevcheckError
from . import options, watch


def bisect(
    package: Annotated[str, typer.Argument(metavar="PACKAGE")],
    span: Annotated[str, typer.Argument(metavar="OLD..NEW", help="Such as 1.0.0..1.9.0.")],
    command: watch.Command = None,
    virtual_gpus: watch.VirtualGpus = None,
    timeout: watch.Timeout = None,
    grace: watch.Grace = 30,
    stall_after: watch.StallAfter = 60,
    stop_after: watch.StopAfter = None,
    strict: watch.Strict = False,
    ignore: watch.Ignore = None,
    json_file: options.JsonFile = None,
    out: options.OutFolder = None,
) -> None:
    """Find the release of a package at which a command's outcome changes."""
    options.require_linux()
    from packaging.version import InvalidVersion, Version

    from ..report.terminal import Terminal
    from ..supervisor import command as watched
    from ..supervisor.bisection import Bisection, python_of
    from ..supervisor.overlays import Overlays
    from ..supervisor.supervision import Limits

    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", package, re.ASCII):
        raise DevcheckError(f"{package} is not the name of a package")
    try:
        oldest, newest = sorted(Version(each) for each in span.split(".."))
    except (InvalidVersion, ValueError):
        raise DevcheckError(f"{span} is not a range of releases, such as 1.0.0..1.9.0") from None
    command = command or []
    watched.require(command)
    limits = Limits(timeout, grace, stall_after, watch.known_codes(ignore), virtual_gpus, stop_after)
    options.require_writable(json_file)
    terminal = Terminal()
    overlays = Overlays(python_of(command), terminal.say)
    run = Bisection(package, command, overlays, limits, strict, out, terminal.say).between(oldest, newest)
    for finding in run.outcome.findings[:1] if run.outcome else []:
        terminal.found(finding)
    options.publish(json_file, run)
    print(run.change)
