"""One process's records, and how far they have been read."""

import sys
from dataclasses import dataclass, field
from typing import BinaryIO

import psutil

from ..model.reading import Reader
from ..model.world import Process
from ..protocol import files, identity
from ..protocol.encoding import VERSION
from ..protocol.processes import NextRecord, ProcessRecord, ResumeRecord
from ..protocol.state import BlockedOn
from . import decoding

CHUNK_BYTES = 1 << 20


@dataclass(eq=False)
class Journal:
    stem: str
    node: str = ""
    process: Process | None = None
    handle: psutil.Process | None = None  # on this node
    segment: int = 0
    offset: int = 0  # in that segment
    has_skipped: bool = False  # to that segment
    finished: bool = False
    open_files: dict[str, BinaryIO] = field(default_factory=dict)
    blocked: tuple[float | None, BlockedOn] = (None, "")  # since when it stood still, and what its native stack showed

    @property
    def path(self) -> str:
        return files.segment_path(self.stem, self.segment)

    def skip_to(self, segment: int) -> None:
        """The agent has deleted the segments before it."""
        self.segment, self.offset, self.has_skipped = segment, 0, True

    def read(self, file: BinaryIO, reader: Reader, end: int = sys.maxsize) -> bool:
        """Whole lines only: the writer may be in the middle of one. True if they go on in the next segment."""
        file.seek(self.offset)
        while self.offset < end and (chunk := file.read(min(CHUNK_BYTES, end - self.offset))):
            chunk += b"" if chunk.endswith(b"\n") else file.readline()
            whole = chunk[: chunk.rfind(b"\n") + 1]
            self.offset += len(whole)
            if whole and self._take(whole, reader):
                self.segment, self.offset = self.segment + 1, 0
                return True
            if len(whole) < len(chunk):
                break
        return False

    def _take(self, lines: bytes, reader: Reader) -> bool:
        if self.process is None:
            header = decoding.header_of(lines)
            self.process = reader.add(header, self.node or _node_of(header))
        version = self.process.header.version
        if version > VERSION:
            self.process.blind = True
            return False
        records = list(decoding.records_in(lines, version))
        for resume in (each for each in records[:2] if isinstance(each, ResumeRecord)):
            if self.has_skipped:
                reader.resume(self.process, resume.operations, decoding.converted(resume.records, version))
            self.has_skipped = False
        reader.read(self.process, records)
        return isinstance(records[-1], NextRecord)

    def close(self) -> None:
        while self.open_files:
            self.open_files.popitem()[1].close()


def _node_of(header: ProcessRecord) -> str:
    """Empty for a process whose PID means the same to devcheck. `srun` starts ranks elsewhere too."""
    system = header.identity.rpartition("/")[0]
    return "" if system == identity.system() else system
