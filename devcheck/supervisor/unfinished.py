"""What a job that is proved stuck would still save by itself. Stopping it waits for that, up to the grace."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from ..model.world import Process
from ..protocol import files
from ..protocol.processes import FlushingRecord
from ..sources.journal import Journal
from ..sources.journals import Journals
from ..sources.processes import has_signal

QUIET_S = 5  # work that shows no sign of life for this long is taken to be over
BETWEEN_FILES_S = 0.5
FLUSHING_S = 1  # a flush may block for ever, as into a full pipe
_NO_DATA = ("/proc/", "/sys/", "/dev/pts/", "/dev/shm/torch_", "/dev/shm/nccl-", "/dev/shm/sem.")


class UnfinishedWork:
    def __init__(self, stuck: set[Process], journals: Journals, everyone: list[psutil.Process]) -> None:
        worlds, self._folder = {each.world for each in stuck}, f"{os.path.realpath(journals.folder.parent)}/"
        local = {each.process: each for each in journals.local() if each.process and each.handle}
        self._stuck = [journal for process, journal in local.items() if process in stuck]
        # The ranks of their worlds that can still get somewhere, and the processes that are no ranks.
        self._free = [local[each] for each in local.keys() - stuck if each.world in worlds and not each.ending.first]
        self._others = set(everyone) - {journal.handle for process, journal in local.items() if process.world}
        self._shared = {file.path for file in _open_files(psutil.Process())}  # such as a redirected stdout
        self._active_at = dict.fromkeys((each.stem for each in self._free), time.monotonic())
        self._last_file, self._written_at = "", 0.0
        self._asked: list[Journal] | None = None
        self._job, self._flushing_since = journals.job, 0.0

    def describe(self) -> str:
        """Empty once there is none."""
        return self._file_in_progress() or self._rank_at_work()

    def _file_in_progress(self) -> str:
        helped = [each for each in self._stuck if each.process and each.process.state and each.process.state.helpers]
        ranks = {each.handle for each in [*self._free, *helped] if each.handle}
        still = {each.handle for each in self._stuck if each.handle} - ranks
        inherited = {file.path for each in still for file in self._written_by(each)}
        readers = self._readers_of(each.handle for each in self._stuck if each.handle)
        # One that handles SIGTERM finishes by itself. One that reads a stuck rank's output cannot finish before it.
        others = {each for each in self._others - readers if not has_signal(each, "SigCgt", signal.SIGTERM)}
        for file in (file for each in ranks | others for file in self._written_by(each)):
            with contextlib.suppress(OSError):
                is_log = file.flags & os.O_APPEND or file.path in inherited
                if not is_log and time.time() - os.stat(file.path).st_mtime < QUIET_S:
                    self._last_file, self._written_at = file.path, time.monotonic()
        is_recent = self._last_file and time.monotonic() - self._written_at < BETWEEN_FILES_S
        return f"{self._last_file} is being written" if is_recent else ""

    def _written_by(self, process: psutil.Process) -> list[Any]:
        written = (file for file in _open_files(process) if file.flags & os.O_ACCMODE != os.O_RDONLY)
        return [each for each in written if not each.path.startswith((self._folder, *_NO_DATA))]

    def _rank_at_work(self) -> str:
        now = time.monotonic()
        for journal in self._free:
            if (process := journal.process) and not process.is_over:
                if process.is_silent or process.now is None or not process.now.idle_s:
                    self._active_at[journal.stem] = now
                if now - self._active_at[journal.stem] < QUIET_S:
                    return f"rank {process.assigned_rank} is not stuck"
        return ""

    def is_flushed(self, has_grace: bool) -> bool:
        """Has the stuck ranks write out what Python still buffers for their files."""
        if self._asked is None:
            self._asked, self._flushing_since = list(filter(self._has_own_files, self._stuck)), time.monotonic()
            for journal in self._asked:
                with contextlib.suppress(OSError), open(journal.stem + files.STATE, "r+b") as file:
                    os.pwrite(file.fileno(), b"!", files.REQUEST_AT)
        asked = (each.process for each in self._asked if each.process and not each.process.is_over)
        left = {each for each in asked if not (each.state and each.state.has_flushed)}
        if has_grace and left - {each.moment.process for each in self._job.events(FlushingRecord)}:
            self._flushing_since = time.monotonic()
        return not left or time.monotonic() - self._flushing_since > FLUSHING_S

    def _has_own_files(self, journal: Journal) -> bool:
        """A pipe to a child counts too."""
        if journal.handle is None:
            return False
        readers = self._readers_of([journal.handle])
        return bool(readers or {file.path for file in self._written_by(journal.handle)} - self._shared)

    def _readers_of(self, ranks: Iterable[psutil.Process]) -> set[psutil.Process]:
        """The other processes whose stdin is a pipe from one of these."""
        pipes = {pipe for each in ranks for pipe in _pipes(each, is_input=False)}
        return {each for each in self._others if _pipes(each, is_input=True) & pipes}


def _open_files(process: psutil.Process) -> list[Any]:
    with contextlib.suppress(psutil.Error, OSError):
        return process.open_files()
    return []


def _pipes(process: psutil.Process, is_input: bool) -> set[str]:
    """That of its stdin, or those of its other descriptors."""
    found = set()
    for link in Path(f"/proc/{process.pid}/fd").glob("0" if is_input else "[1-9]*"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(link))
    return {each for each in found if each.startswith("pipe:")}
