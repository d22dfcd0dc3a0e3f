"""What one node tells the others, through its own run folder.

NFS promises only that a file which one client has flushed is whole for a client that opens it afterwards, and that a
rename is atomic. So each file has one writer, and a node tells the others how far its records are flushed in a
manifest that it replaces. No time stamp is compared: a node is alive while the count in its manifest goes up.
"""

import contextlib
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ..checks.findings import Finding
from ..checks.outcome import Outcome
from ..errors import DevcheckError
from ..model.reading import Reader
from ..model.world import Process
from ..protocol.encoding import VERSION
from ..protocol.processes import EndedRecord
from ..protocol.state import State
from . import migration
from .disk import open_inside, read_inside
from .journal import Journal

MANIFEST, SOURCES = "node.json", "sources.json"
VANISHED_S = 4.0
MOST_SEGMENTS = 256  # more than an agent keeps

Meeting = tuple[str, str, int]  # the host, place and size of a job


class Entry(msgspec.Struct):
    flushed_bytes: int
    state: State | None = None
    end: EndedRecord | None = None
    blind: bool = False
    segment: int = 0  # that `flushed_bytes` is about; the earlier ones are whole


class Manifest(msgspec.Struct):
    beat: int
    host: str
    folder: str  # where the command ran
    meetings: list[Meeting]
    journals: dict[str, Entry]
    finished: bool = False  # its command has ended
    closed: bool = False  # and so has its devcheck
    proved: list[Finding] = []  # what this node ends its ranks for, published before it does
    # Only from the leader.
    summary: Outcome | None = None  # of the whole job
    urgent: bool = False  # it is confirming a finding, and needs fresh states
    suspects: list[int] = []  # the ranks whose native stacks it needs
    peers: list[str] = []  # once closed, the folders that it has read
    version: int = 1  # of the records


class _Versioned(msgspec.Struct):
    version: int = 1


def _decode(content: bytes) -> Manifest:
    if msgspec.json.decode(content, type=_Versioned).version >= VERSION:
        return msgspec.json.decode(content, type=Manifest)
    return msgspec.convert(migration.renamed(msgspec.json.decode(content)), Manifest)


@dataclass
class Peer:
    """Another node's run folder."""

    folder: Path
    manifest: Manifest | None = None
    is_of_this_job: bool = False  # and not of an earlier one with the same address
    changed_at: float = 0
    journals: dict[str, Journal] = field(default_factory=dict)

    @property
    def processes(self) -> list[Process]:
        return [journal.process for journal in self.journals.values() if journal.process]

    @property
    def has_left(self) -> bool:
        return bool(self.manifest and (self.manifest.closed or time.monotonic() - self.changed_at > VANISHED_S))

    def refresh(self) -> None:
        if self.manifest and self.manifest.closed:
            return
        # Its handle may be stale, as it is being replaced.
        with contextlib.suppress(OSError, msgspec.MsgspecError, DevcheckError):
            manifest = _decode(read_inside(self.folder / MANIFEST))
            if self.manifest is None or manifest.beat != self.manifest.beat:
                self.is_of_this_job |= self.manifest is not None
                self.manifest, self.changed_at = manifest, time.monotonic()

    def read_into(self, reader: Reader) -> None:
        for stem, entry in self.manifest.journals.items() if self.manifest else ():
            journal = self.journals.setdefault(
                stem, Journal(str(self.folder / "records" / Path(stem).name), str(self.folder))
            )
            if not entry.blind:
                with contextlib.suppress(OSError):
                    _catch_up(journal, entry, reader)
            is_current = (journal.segment, journal.offset) >= (entry.segment, entry.flushed_bytes)
            if journal.process and (entry.blind or is_current):
                journal.process.blind |= entry.blind
                if entry.state:
                    reader.observe(journal.process, entry.state)
                if entry.end:
                    reader.ended(journal.process.ending, entry.end)

    def saved_scripts(self) -> dict[str, str]:
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(read_inside(self.folder / SOURCES), type=dict[str, str])
        return {}

    def is_silent(self) -> bool:
        return self.has_left and not (self.manifest and self.manifest.finished)


def _catch_up(journal: Journal, entry: Entry, reader: Reader) -> None:
    if entry.segment - journal.segment > MOST_SEGMENTS:
        journal.skip_to(entry.segment - MOST_SEGMENTS)
    while (journal.segment, journal.offset) < (entry.segment, entry.flushed_bytes):
        is_last = journal.segment == entry.segment
        try:
            with open_inside(Path(journal.path)) as file:
                if not journal.read(file, reader, entry.flushed_bytes if is_last else sys.maxsize):
                    return
        except FileNotFoundError:
            if is_last:
                return
            journal.skip_to(journal.segment + 1)
