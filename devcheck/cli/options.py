"""The options that several commands share."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import DevcheckError
from ..protocol.environment import MOST_VIRTUAL_GPUS

if TYPE_CHECKING:
    from ..supervisor.policy import Limits


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number of seconds")
    return value


def _seconds(help: str) -> object:
    return typer.Option(metavar="S", min=0, callback=_finite, help=help)


def complete_code(start: str) -> list[str]:
    from ..checks import explanations

    return [code for code in explanations.files() if code.startswith(start)]


JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result here, as JSON.")]
OutFolder = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="Save the run in a new folder here.  [default: .devcheck]")
]
Command = Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...", help="What to run, unmodified.")]
VirtualGpus = Annotated[
    int | None, typer.Option(metavar="N", min=1, max=MOST_VIRTUAL_GPUS, help="Run CUDA code on N virtual GPUs.")
]
Timeout = Annotated[float | None, _seconds("End the job after this long.")]
Grace = Annotated[float, _seconds("How long a job that is told to end may take to save.")]
StallAfter = Annotated[float, _seconds("Note a wait that lasts this long.")]
StopAfter = Annotated[float | None, _seconds("End a standstill that lasts this long, even if it has a way out.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")]
Ignore = Annotated[
    list[str] | None,
    typer.Option(metavar="CODE", autocompletion=complete_code, help="Do not report this finding, or stop for it."),
]


def limits(
    timeout: float | None,
    grace: float,
    stall_after: float,
    ignore: list[str] | None,
    virtual_gpus: int | None,
    stop_after: float | None,
    steps: int | None = None,
) -> "Limits":
    from ..checks import explanations
    from ..supervisor.policy import Limits

    ignored = frozenset(map(explanations.require_known, ignore or []))
    return Limits(timeout, grace, stall_after, ignored, virtual_gpus, stop_after, steps)


def require_linux() -> None:
    if sys.platform != "linux":
        raise DevcheckError(f"this needs Linux, not {sys.platform}: use WSL 2, a container or a virtual machine")
