"""Runs one side of a comparison under supervision."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...checks.outcome import Outcome
from ...errors import DevcheckError
from ...model.job import Job
from ...protocol import environment
from ...report.terminal import Terminal
from ...supervisor.foreground import Foreground
from ...supervisor.policy import Limits
from ...supervisor.session import Session
from ...supervisor.tree import WholeTree

MOST_BYTES = 8 << 30
# Whatever a tracker then writes is a file, which vanishes.
_WITHOUT_TRACKERS = {
    "WANDB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_NEEDS_NAMESPACES = (
    "`compare` keeps its two runs from changing your files, and this system does not allow that ({}): it needs "
    "Linux 5.11 and user namespaces. In Docker add `--cap-add SYS_ADMIN --security-opt apparmor=unconfined`; "
    "on Ubuntu set `kernel.apparmor_restrict_unprivileged_userns=0`"
)


class Side(NamedTuple):
    outcome: Outcome
    job: Job


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A shell removes it at the end of its input, so also if devcheck is killed."""
    folder = tempfile.mkdtemp(prefix="devcheck-compare-")
    removing = ["sh", "-c", 'trap "" INT TERM HUP; read -r _; rm -rf -- "$0"', folder]
    with subprocess.Popen(removing, stdin=subprocess.PIPE, start_new_session=True):
        for name in ("exchange", "memory"):
            Path(folder, name).mkdir()
        yield Path(folder)


def _isolated(command: list[str], private: Path, *kept: Path) -> list[str]:
    script, folders = Path(__file__).with_name("isolation.py"), [private / "memory", private / "exchange", *kept]
    return [sys.executable, "-I", str(script), *(str(each.resolve()) for each in folders), "--", *command]


def require_isolation(private: Path) -> None:
    trial = subprocess.run(_isolated(["true"], private), capture_output=True, text=True)
    if trial.returncode:
        raise DevcheckError(_NEEDS_NAMESPACES.format(trial.stderr.strip()))


def run(name: str, command: list[str], folder: Path, private: Path, limits: Limits, **variables: str) -> Side:
    """`name` is "job" or "baseline"."""
    (folder / name).mkdir(0o700)
    room = min(MOST_BYTES, shutil.disk_usage(private).free // 2)
    told = {environment.SIDE: name, environment.EXCHANGE: str(private / "exchange"), environment.MOST_BYTES: str(room)}
    with contextlib.closing(Foreground()) as foreground:
        # Nothing that it would save is kept, so it needs no time for that.
        session = Session(folder / name, replace(limits, grace_s=0), Terminal(), WholeTree())
        settings = session.environment({**os.environ, **_WITHOUT_TRACKERS, **told, **variables})
        session.adopt(foreground.spawn(_isolated(command, private, session.records), settings))
        return Side(foreground.follow(session), session.job)


def as_one_process(command: list[str]) -> list[str]:
    """The agent takes care of torchrun and Lightning. DeepSpeed has a launcher of its own."""
    words = [part for word in command for part in (word.split("=", 1) if re.match(r"--num_gpus=", word) else [word])]
    return ["1" if before == "--num_gpus" else word for before, word in zip(["", *words], words, strict=False)]
