"""The command line. Commands import what they need when they run, which keeps `--help` and `list` quick."""

import atexit
import contextlib
import gc
import sys

import typer

from ..errors import DevcheckError
from . import attach, bisect, explain, list_scenarios, probe, report, run, streams, watch

app = typer.Typer(
    help="Reproduce and diagnose multi-device bugs in PyTorch and Lightning.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(list_scenarios.list_scenarios)
app.command()(run.run)
app.command(context_settings={"allow_interspersed_args": False})(watch.watch)
app.command()(attach.attach)
app.command()(probe.probe)
app.command()(report.report)
app.command()(explain.explain)
app.command()(bisect.bisect)


def main() -> None:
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
