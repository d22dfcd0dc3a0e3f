"""The command line. It only parses arguments: devcheck/workflows does the work."""

import atexit
import contextlib
import functools
import gc
import sys
from typing import Annotated

import typer

from ..errors import DevcheckError
from . import commands, streams, usage

# A wide job is many objects that all stay, and collecting at the usual pace would double the time to a verdict.
GC_THRESHOLD = 50_000

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
command = functools.partial(app.command, cls=usage.Command)
command("list")(commands.list_scenarios)
command()(commands.run)
command(context_settings={"allow_interspersed_args": False})(commands.watch)
command(context_settings={"allow_interspersed_args": False})(commands.compare)
command()(commands.attach)
command()(commands.triage)
command()(commands.probe)
command()(commands.report)
command()(commands.explain)
command()(commands.bisect)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"devcheck {version('devcheck')}")
        raise typer.Exit


@app.callback()
def _devcheck(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Reproduce and diagnose multi-device bugs in PyTorch and Lightning."""


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # a last collection would only delay the exit
    streams.prepare()
    try:
        try:
            app(prog_name="devcheck")
        finally:
            streams.finish()
    except BrokenPipeError:  # the reader has had enough, which needs no message
        sys.exit(1)
    except (DevcheckError, OSError) as error:
        from ..report.text import one_line

        with contextlib.suppress(OSError):
            print(f"devcheck: error: {one_line(str(error))}", file=sys.stderr)
        sys.exit(2)
