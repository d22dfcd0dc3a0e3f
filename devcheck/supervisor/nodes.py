"""Several nodes, meeting in a shared folder.

One of them leads: it reads every node's records, and publishes the verdict. The others read only its manifest, so the
traffic grows with the number of nodes and not with its square.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..checks.findings import Finding
from ..checks.outcome import Outcome
from ..model.job import SilentNode
from ..model.waits.delays import awaited
from ..model.world import Process, World
from ..protocol.encoding import VERSION
from ..sources.journal import Journal
from ..sources.journals import Journals
from ..sources.peers import MANIFEST, SOURCES, Entry, Manifest, Meeting, Peer
from . import folder
from .roster import Roster

CALM_S, URGENT_S = 1.0, 0.05  # between manifests
READ_EVERY_S = 0.5
# A wait that begins is worth an early manifest. Many jobs have one in every step, so their number is limited.
MOST_EARLY, EARLY_PER_S = 3, 0.25


def _local_ranks(world: World) -> int:
    return world.remember(("here", world), lambda: sum(not each.node for each in world.ranks.values()))


def meetings(processes: list[Process]) -> set[Meeting]:
    """The jobs that these processes are in or were started for, and that have ranks elsewhere."""
    found = set()
    for process in processes:
        world, told, size = process.world, process.header.environment, process.setting("WORLD_SIZE")
        if world and _local_ranks(world) < world.size:
            found.add((world.host, world.place, world.size))
        elif not world and size and size > (process.setting("LOCAL_WORLD_SIZE") or size):
            found.add((told.get("MASTER_ADDR", ""), f"port {told.get('MASTER_PORT')}", size))
    return found


class Nodes:
    def __init__(self, run_folder: Path, journals: Journals, enabled: bool) -> None:
        self._folder, self._journals, self._job = run_folder, journals, journals.job
        self._roster = Roster(run_folder) if enabled else None
        self.own = Manifest(0, socket.gethostname(), self._job.scripts.folder, [], {}, version=VERSION)
        self.leader: Peer | None = None  # None while this node leads
        self.peers: list[Peer] = []  # whose records are read
        self.shares_records = False  # for now: a rank that only joins late seems at first to be elsewhere
        self._published_at = self._read_at = 0.0
        self._events: object = None
        self._waits: object = None
        self._early = float(MOST_EARLY)

    @property
    def led(self) -> Manifest | None:
        """The leader's manifest, once it has a verdict for this job."""
        manifest = self.leader and self.leader.is_of_this_job and self.leader.manifest
        return manifest if manifest and manifest.summary else None

    def _local(self) -> list[Process]:
        return [each.process for each in self._journals.local() if each.process and not each.process.node]

    def exchange(self, frozen: bool) -> None:
        """Once `frozen`, the job is being ended from outside, and its further records would mislead."""
        local = self._local()
        found = meetings([each for each in local if not _is_standalone(each)]) if self._roster else set()
        self.shares_records = bool(found or self.peers)
        is_new = not found <= set(self.own.meetings)
        self.own.meetings = sorted({*self.own.meetings, *found})
        if self._roster is None or not self.own.meetings:
            return
        waits = [(each.pid, each.operations) for each in local if awaited(each)]
        if is_new or self._is_due(local, waits):
            self.publish(frozen)
            assigned_ranks = [
                each.assigned_rank if each.assigned_rank is not None else each.setting("SLURM_PROCID") for each in local
            ]
            for meeting in self.own.meetings:
                self._roster.sign_in(
                    meeting,
                    min((assigned_rank for assigned_rank in assigned_ranks if assigned_rank is not None), default=0),
                )
        is_alert = waits or self.own.urgent or self.own.finished
        if time.monotonic() - self._read_at >= (URGENT_S if is_alert else READ_EVERY_S):
            self._read(self._roster)
        self._job.outside.silent_nodes = list(self._silent())

    def _is_due(self, local: list[Process], waits: list[tuple[int | None, int]]) -> bool:
        idle_s, suspects = time.monotonic() - self._published_at, self.suspects
        blocked = [each.state and each.state.host and each.state.host.blocked_on for each in local if each in suspects]
        events = ([(each.is_over, each.ending.crash is None) for each in local], blocked)
        if idle_s >= CALM_S or (idle_s >= URGENT_S and (events != self._events or (self.led and self.led.urgent))):
            self._early = min(MOST_EARLY, self._early + idle_s * EARLY_PER_S)
        elif waits and waits != self._waits and self._early >= 1 and self.leader:
            self._early += idle_s * EARLY_PER_S - 1
        else:
            return False
        self._events, self._waits = events, waits
        return True

    @property
    def suspects(self) -> set[Process]:
        """This node's ranks whose native stacks the leader asks for."""
        wanted = set(self.led.suspects if self.led else ())
        return {each for each in self._local() if each.rank in wanted} if wanted else set()

    def _read(self, roster: Roster) -> None:
        self._read_at = time.monotonic()
        if self.leader is None or self.leader.has_left or not roster.is_first(self.leader):
            roster.update()
        last = self.leader
        if last:
            last.refresh()
        if last and last.manifest and last.manifest.closed and last.is_of_this_job:
            roster.vouch_for(last.manifest.peers)
            if self.own.finished or last.manifest.proved:  # its last verdict is this node's too
                return
        if not (last and last.is_of_this_job and roster.is_first(last) and not last.has_left):
            self.leader = roster.leader()
        self.peers = [] if self.leader else roster.everyone()
        for peer in self.peers:
            peer.read_into(self._journals.reader)

    def lead(self, summary: Outcome, urgent: bool, suspects: list[int], frozen: bool) -> None:
        """Tell the others at once if the verdict, or what it needs of them, has changed."""
        own = self.own
        is_news = (own.summary and own.summary.findings, own.urgent, own.suspects) != (
            summary.findings,
            urgent,
            suspects,
        )
        own.summary, own.urgent, own.suspects = summary, urgent, suspects
        if is_news:
            self.publish(frozen)

    def publish(self, frozen: bool) -> None:
        own = self.own
        if not own.meetings:
            return
        if not frozen:
            own.journals = {Path(each.stem).name: self._entry(each) for each in self._journals.local() if each.process}
        own.beat, self._published_at = own.beat + 1, time.monotonic()
        with contextlib.suppress(OSError):  # the others then say that this node has stopped reporting
            folder.write_private(self._folder / f"{MANIFEST}.next", msgspec.json.encode(own))
            os.replace(self._folder / f"{MANIFEST}.next", self._folder / MANIFEST)

    def close(self, frozen: bool) -> None:
        if self.own.meetings:
            with contextlib.suppress(OSError):
                folder.write_private(self._folder / SOURCES, msgspec.json.encode(self._job.scripts.texts))
        self.own.finished = self.own.closed = True
        self.own.peers = [peer.folder.name for peer in self.peers]
        self.publish(frozen)

    def _entry(self, journal: Journal) -> Entry:
        assert journal.process
        known = self.own.journals.get(Path(journal.stem).name)
        if known is None or (known.segment, known.flushed_bytes) < (journal.segment, journal.offset):
            with contextlib.suppress(OSError), open(journal.path, "rb") as file:
                os.fsync(file)
        return Entry(
            journal.offset, journal.process.state, journal.process.ending.end, journal.process.blind, journal.segment
        )

    def proved_elsewhere(self) -> list[Finding]:
        manifests = [self.led, *(peer.manifest for peer in self.peers)]
        return next((manifest.proved for manifest in manifests if manifest and manifest.proved), [])

    def are_settled(self) -> bool:
        """Whether no other node may still tell why this one's ranks failed."""
        if self.leader:
            return bool(self.proved_elsewhere() or (self.led and self.led.closed))
        ended = (peer.has_left or (peer.manifest and peer.manifest.finished) for peer in self.peers)
        return all(ended) or bool(self.proved_elsewhere())

    def with_leaders_view(self, own: Outcome) -> Outcome:
        """This node's outcome, with what only the node that reads every rank's records can tell."""
        whole = self.led.summary if self.led else None
        if whole is None:
            return own
        return replace(
            own,
            ranks=whole.ranks,
            collectives=whole.collectives,
            notices=list(dict.fromkeys([*self._job.notices, *whole.notices])),
            gaps=list(dict.fromkeys([*own.gaps, *whole.gaps])),
            timeline=whole.timeline or own.timeline,
            waits=whole.waits or own.waits,
            checked=whole.checked or own.checked,
        )

    def _silent(self) -> Iterator[SilentNode]:
        for peer in filter(Peer.is_silent, self.peers):
            ranks = {each.assigned_rank for each in peer.processes if not each.is_over}
            if (known := sorted(rank for rank in ranks if rank is not None)) and peer.manifest:
                yield SilentNode(peer.manifest.host, known)


def _is_standalone(process: Process) -> bool:
    """Its launcher says that every rank is on this node."""
    size = process.setting("WORLD_SIZE")
    return size is not None and size == process.setting("LOCAL_WORLD_SIZE")
