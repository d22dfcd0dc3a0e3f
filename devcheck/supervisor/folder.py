"""The run folder, which only its owner can read."""

import contextlib
import os
import platform
import sys
import tempfile
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec

from ..errors import DevcheckError
from ..report.run import Run

DEFAULT_PARENT = Path(".devcheck")
RUN_FILE = "run.json"


def create(out: Path | None) -> Path:
    """A new folder inside `out`, so that runs which share it never mix or overwrite each other."""
    parent = out or DEFAULT_PARENT
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        if out is None:
            (parent / ".gitignore").write_text("*\n")
        return Path(tempfile.mkdtemp(prefix=f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-", dir=parent)).absolute()
    except OSError as error:
        raise DevcheckError(
            f"cannot write the run folder {parent}: {error.strerror}; pass another with --out"
        ) from None


def new_run(kind: Any, command: list[str]) -> Run:
    versions = {"devcheck": version("devcheck"), "system": platform.platform()}
    words = [os.fsencode(word).decode(errors="replace") for word in command or ["devcheck", *sys.argv[1:]]]
    return Run(kind=kind, command=words, started=datetime.now(timezone.utc).isoformat(), versions=versions)


def installed_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("torch", "lightning", "pytorch-lightning", "torchmetrics", "transformers", "accelerate"):
        with contextlib.suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def save(folder: Path, run: Run) -> None:
    """Whole or not at all, so that a run which is cut short keeps its last state."""
    draft = folder / f"{RUN_FILE}.next"
    try:
        write_private(draft, msgspec.json.encode(run))
        draft.replace(folder / RUN_FILE)
    except OSError as error:
        raise DevcheckError(f"cannot save the run in {folder}: {error.strerror}") from None


def write_private(path: Path, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)


def shown(folder: Path) -> str:
    return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)
