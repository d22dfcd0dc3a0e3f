"""What several commands share."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import DevcheckError

if TYPE_CHECKING:
    from ..report.run import Run


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number of seconds")
    return value


def seconds(help: str) -> object:
    return typer.Option(metavar="S", min=0, callback=_finite, help=help)


JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result here, as JSON.")]
OutFolder = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Save the run in a new folder here.  [default: .devcheck]")
]


def require_linux() -> None:
    if sys.platform != "linux":
        raise DevcheckError(f"this needs Linux, not {sys.platform}: use WSL 2, a container or a virtual machine")


def require_writable(file: Path | None, option: str = "--json") -> None:
    """Before the work, so that a long job does not end in this error. An existing file is left as it is."""
    if file is None:
        return
    existed = os.path.lexists(file)
    try:
        if not file.is_fifo():
            file.open("a").close()
    except OSError as error:
        raise DevcheckError(f"cannot write {option} {file}: {error.strerror}") from None
    if not existed:
        file.unlink()


def publish(json_file: Path | None, run: "Run") -> None:
    """Write `--json`, and tell GitHub Actions when running under it."""
    under_actions = os.environ.get("GITHUB_ACTIONS") == "true" and run.kind != "probe"
    if not json_file and not under_actions:
        return
    from ..report import github, json_report, markdown
    from ..supervisor.folder import redacted

    run = redacted(run)
    if json_file:
        try:
            json_file.write_text(json_report.render(run), "utf-8")
        except OSError as error:
            raise DevcheckError(f"cannot write --json {json_file}: {error.strerror}") from None
    if under_actions:
        folder = os.path.relpath(os.getcwd(), os.environ.get("GITHUB_WORKSPACE", "."))
        sys.stderr.write(github.annotations(run, folder))
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with open(summary, "a", encoding="utf-8") as file:
                file.write(markdown.render(run))
