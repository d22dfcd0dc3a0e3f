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

from ..diagnosis.coverage import Checked
from ..diagnosis.findings import Finding
from ..diagnosis.job import Job
from ..diagnosis.records import EndedRecord, State
from ..diagnosis.source import Sources
from ..diagnosis.timeline import Timeline, Waiting
from ..diagnosis.world import Process
from ..errors import DevcheckError
from . import folder
from .journals import Journal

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


class Summary(msgspec.Struct):
    """The whole job, as the leading node sees it."""

    findings: list[Finding] = []
    ranks: int = 0
    collectives: int = 0
    notices: list[str] = []
    gaps: list[str] = []
    timeline: Timeline | None = None
    waits: list[Waiting] = []
    checked: Checked | None = None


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
    summary: Summary | None = None
    urgent: bool = False  # it is confirming a finding, and needs fresh states
    suspects: list[int] = []  # the ranks whose native stacks it needs
    peers: list[str] = []  # once closed, the folders that it has read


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
        with contextlib.suppress(
            OSError, msgspec.MsgspecError, DevcheckError
        ):  # a stale handle, as it is being replaced
            manifest = msgspec.json.decode(folder.read_inside(self.folder / MANIFEST), type=Manifest)
            if self.manifest is None or manifest.beat != self.manifest.beat:
                self.is_of_this_job |= self.manifest is not None
                self.manifest, self.changed_at = manifest, time.monotonic()

    def read_into(self, job: Job) -> None:
        for stem, entry in self.manifest.journals.items() if self.manifest else ():
            journal = self.journals.setdefault(
                stem, Journal(str(self.folder / "records" / Path(stem).name), str(self.folder))
            )
            if not entry.blind:
                with contextlib.suppress(OSError):
                    _catch_up(journal, entry, job)
            is_current = (journal.segment, journal.offset) >= (entry.segment, entry.flushed_bytes)
            if journal.process and (entry.blind or is_current):
                journal.process.blind |= entry.blind
                if entry.state:
                    job.observe(journal.process, entry.state)
                if entry.end:
                    job.ended(journal.node, entry.end)

    def is_silent(self) -> bool:
        return self.has_left and not (self.manifest and self.manifest.finished)


def _catch_up(journal: Journal, entry: Entry, job: Job) -> None:
    if entry.segment - journal.segment > MOST_SEGMENTS:
        journal.skip_to(entry.segment - MOST_SEGMENTS)
    while (journal.segment, journal.offset) < (entry.segment, entry.flushed_bytes):
        is_last = journal.segment == entry.segment
        try:
            with folder.open_inside(Path(journal.path)) as file:
                if not journal.read(file, job, entry.flushed_bytes if is_last else sys.maxsize):
                    return
        except FileNotFoundError:
            if is_last:
                return
            journal.skip_to(journal.segment + 1)


def saved_sources(peer: Peer, sources: Sources) -> None:
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        sources.texts.update(msgspec.json.decode(folder.read_inside(peer.folder / SOURCES), type=dict[str, str]))
