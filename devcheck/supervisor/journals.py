"""Reads the processes' record files as they grow, and the user's source files that they name."""

import collections
import contextlib
import io
import os
import re
import sys
import time
import tokenize
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from ..agent import identity, segments
from ..diagnosis import records as r
from ..diagnosis import wording
from ..diagnosis.job import Job
from ..diagnosis.source import Sources
from ..diagnosis.world import Process

CHUNK_BYTES = 1 << 20
BLOCK_BYTES = 4096
STATE_BYTES = 1 << 20  # asking for its size would make NFS write it out
MOST_FINISHED_BYTES = 16 << 20  # of the records of processes that have ended
MOST_SOURCE_BYTES = 4 << 20

_decode_records = msgspec.json.Decoder(r.AnyRecord).decode_lines
_decode_restated = msgspec.json.Decoder(list[r.AnyRecord]).decode
_decode_state = msgspec.json.Decoder(r.State).decode
_FAULT_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass
class Journal:
    stem: str
    node: str = ""
    handle: psutil.Process | None = None
    process: Process | None = None
    segment: int = 0
    offset: int = 0  # in that segment
    has_skipped: bool = False  # to it
    finished: bool = False
    files: dict[str, BinaryIO] = field(default_factory=dict)  # open ones, by suffix
    blocked: tuple[float | None, r.BlockedOn] = (None, "")  # what its native stack showed, in which still spell

    @property
    def path(self) -> str:
        return segments.path_of(self.stem, self.segment)

    def skip_to(self, segment: int) -> None:
        """The agent has deleted the segments before it."""
        self.segment, self.offset, self.has_skipped = segment, 0, True

    def read(self, file: BinaryIO, job: Job, end: int = sys.maxsize) -> bool:
        """Whole lines only: the writer may be in the middle of one. True if they go on in the next segment."""
        file.seek(self.offset)
        while self.offset < end and (chunk := file.read(min(CHUNK_BYTES, end - self.offset))):
            chunk += b"" if chunk.endswith(b"\n") else file.readline()
            whole = chunk[: chunk.rfind(b"\n") + 1]
            self.offset += len(whole)
            records = _decode_records(whole)
            if self.process is None and records and isinstance(records[0], r.ProcessRecord):
                self.process = job.add(records[0], self.node or _node_of(records[0]))
            for resume in (each for each in records[:2] if isinstance(each, r.ResumeRecord)):
                if self.has_skipped and self.process:
                    job.resume(self.process, resume.operations, _decode_restated(resume.records))
                self.has_skipped = False
            if self.process:
                job.read(self.process, records)
            if records and isinstance(records[-1], r.NextRecord):
                self.segment, self.offset = self.segment + 1, 0
                return True
            if len(whole) < len(chunk):
                break
        return False


class Journals:
    def __init__(self, folder: Path, job: Job, sources: Sources) -> None:
        self.folder, self.job, self.sources = folder, job, sources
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
                self._journals[stem] = Journal(os.path.join(self.folder, stem))
            if suffix == "lost":
                self._give_up(self._journals[stem])
        # A shared folder remembers for up to a minute that a name did not exist, so only listed files are opened.
        self._listed = {os.path.join(self.folder, name) for name in names}
        for journal in self._journals.values():
            if not journal.finished:
                self._advance(journal)
        for file in self.job.files - self.sources.texts.keys():
            self.sources.texts[file] = read_source(file)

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
            files, size = self._finished.popleft()
            spent, self._finished_bytes = spent + files, self._finished_bytes - size
        for path in spent:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _advance(self, journal: Journal) -> None:
        if journal.process is None:
            self._read(journal)
        process = journal.process
        if process is None:
            return
        # In this order, the records hold all that the process did before its death or its state.
        dead, state = not process.node and not is_alive(journal.handle), self._state(journal)
        self._read(journal)
        if state:
            if state.host and state.host.since == journal.blocked[0]:
                state.host.blocked_on = state.host.blocked_on or journal.blocked[1]
            self.job.observe(process, state)
        if dead:
            self.job.ended("", r.EndedRecord(process.pid, time.monotonic(), frames=self._fault_frames(journal.stem)))
            journal.finished = True
            while journal.files:
                journal.files.popitem()[1].close()
            size = journal.offset + 3 * BLOCK_BYTES
            self._finished.append(([journal.path, f"{journal.stem}.now", f"{journal.stem}.fault"], size))
            self._finished_bytes += size

    def _read(self, journal: Journal) -> None:
        if self.has_vanished or journal.stem + ".lost" in self._listed:
            return
        try:
            while self._read_segment(journal):
                pass
        except (OSError, msgspec.MsgspecError, LookupError):
            self._give_up(journal)
        if journal.process and not journal.process.node and journal.handle is None:
            journal.handle = _handle(journal.process.header)

    def _read_segment(self, journal: Journal) -> bool:
        """True if there is a later one."""
        path = journal.path
        try:
            with self._opened(journal, path) as file:
                if not journal.read(file, self.job):
                    return False
        except FileNotFoundError:
            numbers = (name.split(".")[1] for name in self._list() if name.startswith(f"{Path(journal.stem).name}."))
            if not (later := [int(each) for each in numbers if each.isdigit() and int(each) > journal.segment]):
                raise
            journal.skip_to(min(later))
        if path in journal.files:
            journal.files.pop(path).close()
        self._read_segments.append(path)
        return True

    def _state(self, journal: Journal) -> r.State | None:
        if journal.stem + ".now" in self._listed:
            with contextlib.suppress(OSError), self._opened(journal, journal.stem + ".now") as file:
                return read_state(file)
        return None

    @contextlib.contextmanager
    def _opened(self, journal: Journal, path: str) -> Iterator[BinaryIO]:
        """On NFS each opening asks the server, which only a file from another node needs."""
        if path not in journal.files:
            journal.files[path] = open(path, "rb")  # noqa: SIM115
        try:
            yield journal.files[path]
        finally:
            if journal.process is None or journal.process.node:
                journal.files.pop(path).close()

    def _give_up(self, journal: Journal) -> None:
        if journal.process is None:
            with contextlib.suppress(OSError, msgspec.MsgspecError), open(journal.stem + ".lost", "rb") as file:
                journal.read(io.BytesIO(file.readline()), self.job)
        pid = int(os.path.basename(journal.stem).partition("-")[0])
        journal.process = journal.process or self.job.add(r.ProcessRecord(pid))
        journal.process.blind = True
        while journal.files:  # or what the agent has deleted would keep its space
            journal.files.popitem()[1].close()
        journal.handle = journal.handle or (None if journal.process.node else _handle(journal.process.header))

    def end_elsewhere(self) -> None:
        """The command has ended, and with it the ranks that it started on other nodes."""
        self.poll()
        unended = [each.process for each in self.local() if each.process and each.process.node]
        unended = [each for each in unended if not each.is_over and each.runs_torch]
        if any(each.crash for each in self.job.processes):  # so these died first, or were ended for that
            for process in unended:
                last_heard = process.state.time if process.state else process.header.started
                self.job.ended(process.node, r.EndedRecord(process.pid, last_heard))
        elif unended:
            who = wording.ranks(each.seat or 0 for each in unended)
            self.job.notices[f"devcheck cannot tell how {who} ended on another node: run `srun devcheck watch …`"] = (
                None
            )

    def local(self) -> list[Journal]:
        return list(self._journals.values())

    @property
    def handles(self) -> dict[Process, psutil.Process]:
        return {each.process: each.handle for each in self._journals.values() if each.process and each.handle}

    def _fault_frames(self, stem: str) -> r.Stack:
        """Where a fatal signal struck, as `faulthandler` wrote it."""
        frames = [r.Frame(file, int(line), function) for file, line, function in _FAULT_FRAME.findall(_fault(stem))]
        installed = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/|/devcheck/(agent|virtual|supervisor)/|^<")
        return tuple(frame for frame in frames if frame.file in self.job.files or not installed.search(frame.file))

    def fault_text(self, process: Process) -> str:
        return next((_fault(each.stem) for each in self._journals.values() if each.process is process), "")


def _node_of(header: r.ProcessRecord) -> str:
    """Empty for a process whose PID means the same to devcheck. `srun` starts ranks elsewhere too."""
    system = header.identity.rpartition("/")[0]
    return "" if system == identity.system() else system


def _handle(header: r.ProcessRecord) -> psutil.Process | None:
    """Only for the very process that wrote these records: its PID may be another's by now."""
    with contextlib.suppress(psutil.Error):
        handle = psutil.Process(header.pid)
        return handle if header.identity and identity.of_process(header.pid) == header.identity else None
    return None


def is_alive(handle: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        # A process whose first thread has exited shows as a zombie while the others run.
        return bool(
            handle and handle.is_running() and (handle.status() != psutil.STATUS_ZOMBIE or handle.num_threads() > 1)
        )
    return False


def read_state(file: BinaryIO) -> r.State | None:
    """None while the agent is writing over it."""
    line = os.pread(file.fileno(), STATE_BYTES, 0).partition(b"\n")[0]
    return _decode_state(line[8:]) if line[:8] == b"%08x" % zlib.crc32(line[8:]) and line[8:] else None


def _fault(stem: str) -> str:
    with contextlib.suppress(OSError):
        return Path(stem + ".fault").read_text(errors="replace")
    return ""


def read_source(file: str) -> str:
    """Read when first named, so that an edit during a long job does not move its lines."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if os.path.isfile(file) and os.path.getsize(file) <= MOST_SOURCE_BYTES:
            with tokenize.open(file) as text:
                return text.read()
    return ""
