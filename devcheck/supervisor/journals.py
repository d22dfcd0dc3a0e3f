"""Reads the processes' record files as they grow, and the user's source files that they name."""

import contextlib
import os
import re
import sys
import time
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from ..diagnosis import records as r
from ..diagnosis.job import Job
from ..diagnosis.source import Sources
from ..diagnosis.world import Process

CHUNK_BYTES = 1 << 20
MOST_SOURCE_BYTES = 4 << 20

_decode_records = msgspec.json.Decoder(r.AnyRecord).decode_lines
_decode_state = msgspec.json.Decoder(r.State).decode
_FAULT_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass
class Journal:
    stem: str
    node: str = ""
    handle: psutil.Process | None = None
    process: Process | None = None
    offset: int = 0
    finished: bool = False

    def read(self, file: BinaryIO, job: Job, end: int = sys.maxsize) -> None:
        """Whole lines only: the writer may be in the middle of one."""
        file.seek(self.offset)
        while self.offset < end and (chunk := file.read(min(CHUNK_BYTES, end - self.offset))):
            chunk += b"" if chunk.endswith(b"\n") else file.readline()
            whole = chunk[: chunk.rfind(b"\n") + 1]
            self.offset += len(whole)
            records = _decode_records(whole)
            if records and isinstance(records[0], r.ProcessRecord):
                self.process = job.add(records[0], self.node)
            if self.process:
                job.read(self.process, records)
            if len(whole) < len(chunk):
                break


class Journals:
    def __init__(self, folder: Path, job: Job, sources: Sources) -> None:
        self.folder, self.job, self.sources = folder, job, sources
        self._journals: dict[str, Journal] = {}

    def poll(self) -> None:
        names = sorted(os.listdir(self.folder), key=lambda name: name.partition("-")[2])
        for name in names:
            stem, _, suffix = name.partition(".")
            if suffix in ("jsonl", "lost") and stem not in self._journals:
                self._journals[stem] = Journal(
                    os.path.join(self.folder, stem), "", _handle(int(stem.partition("-")[0]))
                )
            if suffix == "lost":
                self._give_up(self._journals[stem])
        for journal in self._journals.values():
            if not journal.finished:
                self._advance(journal)
        for file in self.job.files - self.sources.texts.keys():
            self.sources.texts[file] = read_source(file)

    def _advance(self, journal: Journal) -> None:
        # In this order, the records hold all that the process did before its death or its state.
        dead, state = not is_alive(journal.handle), _state(journal.stem)
        try:
            self._read(journal)
        except (OSError, msgspec.MsgspecError, LookupError):
            self._give_up(journal)
        if process := journal.process:
            if state:
                self.job.observe(process, state)
            if dead:
                frames = self._fault_frames(journal.stem)
                self.job.ended(process.node, r.EndedRecord(process.pid, time.monotonic(), frames=frames))
        journal.finished = dead

    def _read(self, journal: Journal) -> None:
        if journal.process and journal.process.blind and not os.path.exists(journal.stem + ".jsonl"):
            return
        with open(journal.stem + ".jsonl", "rb") as file:
            journal.read(file, self.job)

    def _give_up(self, journal: Journal) -> None:
        pid = int(os.path.basename(journal.stem).partition("-")[0])
        journal.process = journal.process or self.job.add(r.ProcessRecord(pid))
        journal.process.blind = True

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


def _handle(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def is_alive(handle: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.Error):
        # A process whose first thread has exited shows as a zombie while the others run.
        return bool(
            handle and handle.is_running() and (handle.status() != psutil.STATUS_ZOMBIE or handle.num_threads() > 1)
        )
    return False


def _state(stem: str) -> r.State | None:
    with contextlib.suppress(OSError, msgspec.MsgspecError), open(stem + ".now", "rb") as file:
        return _decode_state(file.read())
    return None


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
