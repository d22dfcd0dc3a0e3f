"""The run folder, which only its owner can read."""

import codecs
import contextlib
import os
import platform
import pwd
import socket
import sys
import tempfile
from datetime import datetime, timezone
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import msgspec

from ..errors import DevcheckError
from ..frameworks.registry import OLDEST
from ..report.privacy.redaction import Redactor, allowed
from ..report.privacy.secret_search import secrets_in
from ..report.run import FORMAT, Run
from ..sources.disk import read_inside

DEFAULT_PARENT = Path(".devcheck")
RUN_FILE = "run.json"


def create(out: Path | None) -> Path:
    """A new folder inside `out`, so that runs which share it never mix or overwrite each other."""
    parent = out or DEFAULT_PARENT
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        if out is None:
            (parent / ".gitignore").write_text("*\n")
        return Path(
            tempfile.mkdtemp(prefix=f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S%f}"[:-3] + "-", dir=parent)
        ).absolute()
    except OSError as error:
        raise DevcheckError(
            f"cannot write the run folder {parent}: {error.strerror}; pass another with --out"
        ) from None


def new_run(kind: Any, command: list[str]) -> Run:
    versions = {
        "devcheck": version("devcheck"),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    words = [os.fsencode(word).decode(errors="replace") for word in command or ["devcheck", *sys.argv[1:]]]
    started = datetime.now(timezone.utc).isoformat()
    return Run(kind=kind, command=words, started=started, versions=versions, environment=allowed(os.environ))


def redacted(run: Run) -> Run:
    """Done before saving: only this machine knows its own names and secrets."""
    hosts = [socket.gethostname(), *(os.environ.get(name, "") for name in ("MASTER_ADDR", "SLURM_NODELIST"))]
    users = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
    with contextlib.suppress(KeyError):  # a container's user may have no name
        users.append(pwd.getpwuid(os.getuid()).pw_name)
    homes = [os.path.expanduser("~"), os.path.realpath(os.path.expanduser("~"))]
    return Redactor(homes, users, hosts, secrets_in(os.environ, run.command)).run(run)


def package_versions(folders: list[str]) -> dict[str, str]:
    names = [package.replace("_", "-") for package in OLDEST]
    return {name: each.version for name in names for each in distributions(name=name, path=folders[::-1])}


def installed_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **package_versions(sys.path)}


def save(folder: Path, run: Run, may_have_vanished: bool = False) -> None:
    """Whole or not at all, so that a run which is cut short keeps its last state."""
    draft = folder / f"{RUN_FILE}.next"
    try:
        if may_have_vanished:  # only once the job is over: it may mean to make that folder itself
            folder.parent.mkdir(0o700, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
        write_private(draft, msgspec.json.encode(redacted(run)))
        draft.replace(folder / RUN_FILE)
    except OSError as error:
        raise DevcheckError(f"cannot save the run in {folder}: {error.strerror}") from None


def write_private(path: Path, content: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)


def shown(folder: Path) -> str:
    with contextlib.suppress(ValueError, FileNotFoundError):  # it is elsewhere, or the working folder has vanished
        return str(folder.relative_to(Path.cwd()))
    return str(folder)


def locate(given: Path | None) -> Path:
    """A saved run's file: given under any name, in a run's own folder, or the latest in a folder of runs."""
    place = given or DEFAULT_PARENT
    if os.path.lexists(place) and not place.is_dir():
        return place.parent.resolve() / place.name
    if os.path.lexists(place / RUN_FILE):
        return place.resolve() / RUN_FILE
    runs = sorted(file.parent for file in place.glob(f"*/{RUN_FILE}") if not file.parent.is_symlink())
    if not runs:
        why = "holds no saved run" if place.is_dir() else "does not exist"
        raise DevcheckError(f"{place} {why}: `devcheck watch` and `devcheck run` say where they save theirs")
    return runs[-1].resolve() / RUN_FILE


class _Versioned(msgspec.Struct):
    format: int | None = None  # of a saved run
    schema: Any = None  # of a JSON report


def load(file: Path) -> Run:
    content = read_inside(file).removeprefix(codecs.BOM_UTF8)
    try:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
            content = content.decode("utf-16").encode()
        saved = msgspec.json.decode(content, type=_Versioned)
        if saved.format is None:
            what = "a JSON report, not a saved run" if saved.schema else "not a saved run"
            raise DevcheckError(f"{file} is {what}: give the run's folder or its {RUN_FILE}")
        if saved.format > FORMAT:
            raise DevcheckError(f"{file} is from a newer devcheck (format {saved.format}): upgrade to read it")
        return msgspec.json.decode(content, type=Run)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise DevcheckError(f"{file} is damaged, or not a saved run: {error}") from None
