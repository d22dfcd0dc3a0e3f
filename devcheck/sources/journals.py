"""Reads the journals in a run's records folder as they grow."""

import collections
import contextlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from ..checks import wording
from ..frameworks.ownership import USER, owner_of
from ..model.reading import Reader
from ..model.world import Process
from ..protocol import files
from ..protocol.processes import EndedRecord, ProcessRecord
from ..protocol.state import State
from ..protocol.values import Frame
from . import decoding
from .disk import read_scripts
from .journal import Journal
from .processes import handle_of, is_alive, is_running

BLOCK_BYTES = 4096
MOST_FINISHED_BYTES = 16 << 20  # of the records of processes that have ended

_DAMAGE = (msgspec.MsgspecError, LookupError, ValueError)
_FAULT_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class Journals:
    def __init__(self, folder: Path, reader: Reader) -> None:
        self.folder, self.reader, self.job = folder, reader, reader.job
        self._journals: dict[str, Journal] = {}
        self._listed: set[str] = set()
        self._made_as = os.stat(folder)
        self.has_vanished = False
        self._read_segments: list[str] = []
        self._finished: collections.deque[tuple[list[str], int]] = collections.deque()  # files and their size
        self._finished_bytes = 0

    def poll(self) -> None:
        names = self._list()
        for name in names:
            stem, suffix = name.partition(".")[0], name.rpartition(".")[2]
            if suffix in ("jsonl", "lost") and stem not in self._journals:
                self._journals[stem] = Journal(f"{self.folder}/{stem}")
            if suffix == "lost":
                self._give_up(self._journals[stem])
        # A shared folder remembers for up to a minute that a name did not exist, so only listed files are opened.
        self._listed = {f"{self.folder}/{name}" for name in names}
        for journal in self._journals.values():
            if not journal.finished:
                self._advance(journal)
        read_scripts(self.job.scripts)

    def _list(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not self.has_vanished and os.path.samestat(os.stat(self.folder), self._made_as):
                return sorted(os.listdir(self.folder), key=lambda name: name.partition("-")[2])
        self.has_vanished = True
        for process in self.job.processes:
            process.blind = True
        return []

    def delete_read(self, are_shared: bool) -> None:
        """Segments that `are_shared` with other nodes are left to the agent, which keeps the latest."""
        spent, self._read_segments = [] if are_shared else self._read_segments, []
        while self._finished_bytes > MOST_FINISHED_BYTES and not are_shared:
            paths, size = self._finished.popleft()
            spent, self._finished_bytes = spent + paths, self._finished_bytes - size
        for path in spent:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def forget_finished(self) -> None:
        """With their files, so that a long suite's tests all cost the same."""
        for name in [name for name, journal in self._journals.items() if journal.finished]:
            del self._journals[name]
            for path in self.folder.glob(f"{name}.*"):
                path.unlink(missing_ok=True)

    def release(self, runner: Process) -> None:
        """Tells its agent that the ranks which it waits for are being ended."""
        for journal in (each for each in self._journals.values() if each.process is runner):
            with contextlib.suppress(OSError), open(journal.stem + files.STATE, "r+b") as file:
                count = sum(os.pread(file.fileno(), 1, files.RELEASE_AT))
                os.pwrite(file.fileno(), bytes([count % 255 + 1]), files.RELEASE_AT)

    def _advance(self, journal: Journal) -> None:
        if journal.process is None:
            self._read(journal)
        process = journal.process
        if process is None:
            return
        # In this order, the records hold all that the process did before its death or its state.
        dead, state = not process.node and not is_running(process.header), self._state(journal)
        self._read(journal)
        if state:
            if state.host and state.host.since == journal.blocked[0]:
                state.host.blocked_on = state.host.blocked_on or journal.blocked[1]
            self.reader.observe(process, state)
        if dead:
            self._note_death(journal, process)

    def _read(self, journal: Journal) -> None:
        if self.has_vanished or journal.stem + files.LOST in self._listed:
            return
        try:
            while self._read_segment(journal):
                pass
        except (OSError, *_DAMAGE):
            self._give_up(journal)
        if journal.process and not journal.process.node and journal.handle is None:
            journal.handle = handle_of(journal.process.header)

    def _read_segment(self, journal: Journal) -> bool:
        """True if there is a later one."""
        path = journal.path
        try:
            with self._opened(journal, path) as file:
                if not journal.read(file, self.reader):
                    return False
        except FileNotFoundError:
            numbers = (name.split(".")[1] for name in self._list() if name.startswith(f"{Path(journal.stem).name}."))
            if not (later := [int(each) for each in numbers if each.isdigit() and int(each) > journal.segment]):
                raise
            journal.skip_to(min(later))
        if path in journal.open_files:
            journal.open_files.pop(path).close()
        self._read_segments.append(path)
        return True

    def _state(self, journal: Journal) -> State | None:
        if journal.stem + files.STATE in self._listed:
            with contextlib.suppress(OSError), self._opened(journal, journal.stem + files.STATE) as file:
                return decoding.read_state(file)
        return None

    @contextlib.contextmanager
    def _opened(self, journal: Journal, path: str) -> Iterator[BinaryIO]:
        """On NFS each opening asks the server, which only a file from another node needs."""
        if path not in journal.open_files:
            journal.open_files[path] = open(path, "rb")  # noqa: SIM115
        try:
            yield journal.open_files[path]
        finally:
            if journal.process is None or journal.process.node:
                journal.open_files.pop(path).close()

    def _give_up(self, journal: Journal) -> None:
        if journal.process is None:
            with contextlib.suppress(OSError, *_DAMAGE), open(journal.stem + files.LOST, "rb") as file:
                journal.read(io.BytesIO(file.readline()), self.reader)
        pid = int(os.path.basename(journal.stem).partition("-")[0])
        journal.process = journal.process or self.reader.add(ProcessRecord(pid))
        journal.process.blind = True
        journal.close()  # or what the agent has deleted would keep its space
        journal.handle = journal.handle or (None if journal.process.node else handle_of(journal.process.header))

    def end_elsewhere(self) -> None:
        """The command has ended, and with it the ranks that it started on other nodes."""
        self.poll()
        unended = [each.process for each in self.local() if each.process and each.process.node]
        unended = [each for each in unended if not each.is_over and each.role.runs_torch]
        if any(each.ending.crash for each in self.job.processes):  # so these died first, or were ended for that
            for process in unended:
                last_heard = process.state.time if process.state else process.header.started
                self.reader.ended(process.ending, EndedRecord(process.pid, last_heard))
        elif unended:
            who = wording.ranks(each.assigned_rank or 0 for each in unended)
            notice = f"devcheck cannot tell how {who} ended on another node: run `srun devcheck watch …`"
            self.job.notices[notice] = None

    def local(self) -> list[Journal]:
        return list(self._journals.values())

    @property
    def handles(self) -> dict[Process, psutil.Process]:
        return {each.process: each.handle for each in self._journals.values() if each.process and each.handle}

    def living(self, wanted: Callable[[Process], bool]) -> set[psutil.Process]:
        return {handle for process, handle in self.handles.items() if wanted(process) and is_alive(handle)}

    def _note_death(self, journal: Journal, process: Process) -> None:
        """`faulthandler` has written where a fatal signal struck."""
        process.ending.fault_text = text = _fault(journal.stem)
        frames = (Frame(file, int(line), function) for file, line, function in _FAULT_FRAME.findall(text))
        users = tuple(each for each in frames if each.file in self.job.scripts.files or owner_of(each.file) == USER)
        self.reader.ended(process.ending, EndedRecord(process.pid, time.monotonic(), frames=users))
        journal.finished = True
        journal.close()
        size = journal.offset + 3 * BLOCK_BYTES
        self._finished.append(([journal.path, journal.stem + files.STATE, journal.stem + files.FAULT], size))
        self._finished_bytes += size


def _fault(stem: str) -> str:
    with contextlib.suppress(OSError):
        return Path(stem + files.FAULT).read_text(errors="replace")
    return ""
