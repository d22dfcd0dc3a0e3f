"""Several nodes, meeting in a shared folder.

NFS promises only that a file which one client has flushed is whole for a client that opens it afterwards, and that a
rename is atomic. So each file has one writer, and a node tells the others how far its records are flushed in a
manifest that it replaces. No time stamp is compared: a node is alive while the count in its manifest goes up.
"""

import contextlib
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ..diagnosis import wording
from ..diagnosis.findings import Finding, Site, finding
from ..diagnosis.job import Job
from ..diagnosis.records import EndedRecord, State
from ..diagnosis.source import Sources
from ..diagnosis.world import Process
from ..errors import DevcheckError
from . import folder
from .journals import Journal, Journals

MANIFEST, SOURCES = "node.json", "sources.json"
PUBLISH_EVERY_S = 0.2
VANISHED_S = 4.0

Meeting = tuple[str, str, int]  # the host, place and size of a job


class Entry(msgspec.Struct):
    flushed_bytes: int
    state: State | None = None
    end: EndedRecord | None = None
    blind: bool = False


class Manifest(msgspec.Struct):
    beat: int
    host: str
    folder: str  # where the command ran
    meetings: list[Meeting]
    journals: dict[str, Entry]
    finished: bool = False
    proved: list[Finding] = []  # what this node ends its ranks for, published before it does


@dataclass
class Peer:
    """Another node's run folder."""

    folder: Path
    manifest: Manifest | None = None
    changed_at: float = 0
    journals: dict[str, Journal] = field(default_factory=dict)

    @property
    def processes(self) -> list[Process]:
        return [journal.process for journal in self.journals.values() if journal.process]

    def refresh(self) -> None:
        with contextlib.suppress(OSError, msgspec.MsgspecError, DevcheckError):  # stale, or not there yet
            manifest = msgspec.json.decode(folder.read_inside(self.folder / MANIFEST), type=Manifest)
            if self.manifest is None or manifest.beat != self.manifest.beat:
                self.manifest, self.changed_at = manifest, time.monotonic()

    def read_into(self, job: Job) -> None:
        for stem, entry in self.manifest.journals.items() if self.manifest else ():
            journal = self.journals.setdefault(
                stem, Journal(str(self.folder / "records" / Path(stem).name), str(self.folder))
            )
            if journal.offset < entry.flushed_bytes and not entry.blind:
                with contextlib.suppress(OSError), folder.open_inside(Path(journal.stem + ".jsonl")) as file:
                    journal.read(file, job, entry.flushed_bytes)
            if journal.process and (entry.blind or journal.offset >= entry.flushed_bytes):
                journal.process.blind |= entry.blind
                if entry.state:
                    job.observe(journal.process, entry.state)
                if entry.end:
                    job.ended(journal.node, entry.end)

    def is_silent(self) -> bool:
        return bool(self.manifest and not self.manifest.finished and time.monotonic() - self.changed_at > VANISHED_S)


def meetings(processes: list[Process]) -> set[Meeting]:
    """The jobs that these processes are in or were started for, and that have ranks elsewhere."""
    found = set()
    for process in processes:
        world, seat, size = process.world, process.header.seat, process.setting("WORLD_SIZE")
        if world and sum(each.node == process.node for each in world.ranks.values()) < world.size:
            found.add((world.host, world.place[0], world.size))
        elif not world and size and size > (process.setting("LOCAL_WORLD_SIZE") or size):
            found.add((seat.get("MASTER_ADDR", ""), f"port {seat.get('MASTER_PORT')}", size))
    return found


class Nodes:
    def __init__(self, run_folder: Path, journals: Journals, enabled: bool) -> None:
        self._folder, self._journals, self._job = run_folder, journals, journals.job
        self._enabled, self._finished = enabled, False
        self.peers: list[Peer] = []
        self._beat, self._published_at = 0, 0.0
        self._proved: list[Finding] = []
        self._meetings: set[Meeting] = set()
        self._entries: dict[str, Entry] = {}
        self._candidates: dict[str, Peer] = {}
        # A folder from before counts only once its manifest is seen to change: it may be an earlier job's.
        self._beats_at_start = {name: peer.manifest.beat for name, peer in self._others().items() if peer.manifest}

    def _others(self) -> dict[str, Peer]:
        with contextlib.suppress(OSError):
            for name in (
                set(os.listdir(self._folder.parent) if self._enabled else ())
                - {self._folder.name}
                - self._candidates.keys()
            ):
                self._candidates[name] = Peer(self._folder.parent / name)
        for peer in self._candidates.values():
            if not (peer.manifest and peer.manifest.finished):
                peer.refresh()
        return self._candidates

    def exchange(self, frozen: bool, now: bool = False) -> None:
        """Once `frozen`, the job is being ended from outside, and its further records would mislead."""
        if not self._enabled or (not now and time.monotonic() - self._published_at < PUBLISH_EVERY_S):
            return
        self._published_at = time.monotonic()
        local = [each for each in self._job.processes if not each.node]
        self._meetings |= meetings([each for each in local if not _is_standalone(each)])
        if self._meetings:
            self.publish(frozen=frozen)
            self.read_peers()

    def read_peers(self) -> None:
        for name, peer in self._others().items() if self._meetings else ():
            manifest = peer.manifest
            is_alive = manifest and manifest.beat != self._beats_at_start.get(name)
            if manifest and is_alive and peer not in self.peers and self._meetings & set(manifest.meetings):
                self.peers.append(peer)
                self._job.spans_nodes = True
        for peer in self.peers:
            peer.read_into(self._job)

    def publish(self, proved: list[Finding] | None = None, finished: bool = False, frozen: bool = False) -> None:
        if not self._meetings:
            return
        finished = self._finished = finished or self._finished
        if not frozen:
            self._entries = {Path(each.stem).name: self._entry(each) for each in self._journals.local() if each.process}
        self._beat, self._proved = self._beat + 1, proved or self._proved
        manifest = Manifest(
            self._beat, socket.gethostname(), os.getcwd(), sorted(self._meetings), self._entries, finished, self._proved
        )
        with contextlib.suppress(OSError):  # the others then say that this node has stopped reporting
            if finished:
                folder.write_private(self._folder / SOURCES, msgspec.json.encode(self._journals.sources.texts))
            folder.write_private(self._folder / f"{MANIFEST}.next", msgspec.json.encode(manifest))
            os.replace(self._folder / f"{MANIFEST}.next", self._folder / MANIFEST)

    def _entry(self, journal: Journal) -> Entry:
        assert journal.process
        known = self._entries.get(Path(journal.stem).name)
        if known is None or known.flushed_bytes < journal.offset:
            with contextlib.suppress(OSError), open(journal.stem + ".jsonl", "rb") as file:
                os.fsync(file)
        return Entry(journal.offset, journal.process.state, journal.process.end, journal.process.blind)

    def proved_elsewhere(self) -> list[Finding]:
        return next((peer.manifest.proved for peer in self.peers if peer.manifest and peer.manifest.proved), [])

    def are_settled(self) -> bool:
        """Whether no other node may still tell why this one's ranks failed."""
        ended = (peer.is_silent() or (peer.manifest and peer.manifest.finished) for peer in self.peers)
        return all(ended) or bool(self.proved_elsewhere())

    def vanished(self, fatal: bool) -> list[Finding]:
        """Silence alone proves nothing: that node's devcheck may be gone while its ranks run on."""
        found = []
        for peer in filter(Peer.is_silent, self.peers):
            ranks = sorted({each.seat for each in peer.processes if each.seat is not None and not each.is_over})
            if ranks and peer.manifest:
                node = f"the node of {wording.ranks(ranks)}"
                summary = f"{node} has vanished" if fatal else f"{node} has stopped reporting"
                help = "see whether that node is up, and whether it can still write to the shared folder"
                site = Site(ranks, "", 0, "", f"hostname: {peer.manifest.host}")
                found.append(finding("rank-crash" if fatal else "stall", summary, help, [site]))
        return found


def _is_standalone(process: Process) -> bool:
    """Its launcher says that every rank is on this node."""
    return process.setting("LOCAL_WORLD_SIZE") is not None and process.setting("LOCAL_WORLD_SIZE") == process.setting(
        "WORLD_SIZE"
    )


def saved_sources(peer: Peer, sources: Sources) -> None:
    with contextlib.suppress(OSError, msgspec.MsgspecError):
        sources.texts.update(msgspec.json.decode(folder.read_inside(peer.folder / SOURCES), type=dict[str, str]))
