"""Which run folders belong to one job, and which of them leads.

Each node signs in with an empty file, once its manifest is there. The others learn of it from the listing, and never
ask for a name that may not exist: NFS would remember that answer for up to a minute.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from ..sources.peers import Meeting, Peer

ROSTER = ".nodes"


class Roster:
    def __init__(self, run_folder: Path) -> None:
        self._own, self._place = run_folder.name, run_folder.parent / ROSTER
        self._jobs: set[str] = set()
        self._first_ranks: dict[str, int] = {}  # by folder
        self._peers: dict[str, Peer] = {}
        self._doubts = 1  # how many folders that may be an earlier job's are read in one round
        self._earlier: set[str] = set()
        with contextlib.suppress(OSError):
            if ROSTER in os.listdir(run_folder.parent):
                self._earlier = {name.split("-", 2)[-1] for name in self._listing()}

    def _listing(self) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self._place)
        return []

    def sign_in(self, meeting: Meeting, first_rank: int) -> None:
        job = hashlib.blake2b(repr(meeting).encode(), digest_size=8).hexdigest()
        first_rank = self._first_ranks.setdefault(self._own, first_rank)
        if job not in self._jobs:
            with contextlib.suppress(OSError):
                self._place.mkdir(0o700, exist_ok=True)
                os.close(os.open(self._place / f"{job}-{first_rank}-{self._own}", os.O_CREAT | os.O_EXCL, 0o600))
                self._jobs.add(job)

    def update(self) -> None:
        for entry in self._listing():
            job, rank, name = (*entry.split("-", 2), "", "")[:3]
            if job in self._jobs and rank.isdecimal() and name not in self._first_ranks:
                self._first_ranks[name] = int(rank)
                self._peers[name] = Peer(self._place.parent / name, is_of_this_job=name not in self._earlier)

    def vouch_for(self, names: list[str]) -> None:
        for name in self._peers.keys() & set(names):
            self._peers[name].is_of_this_job = True

    def is_first(self, peer: Peer) -> bool:
        return self._first_ranks[peer.folder.name] == 0

    def leader(self) -> Peer | None:
        """The node with the lowest rank that is still there, or None if that is this one."""
        doubts = self._doubts
        for name in sorted(sorted(self._first_ranks, reverse=True), key=self._first_ranks.__getitem__):
            if name == self._own:
                return None
            peer = self._peers[name]
            peer.refresh()
            if peer.is_of_this_job and not peer.has_left:
                return peer
            if not peer.has_left and (doubts := doubts - 1) == 0:
                self._doubts *= 2
                return peer
        return None

    def everyone(self) -> list[Peer]:
        """Freshly read. A folder from before this node began counts once its manifest is seen to change."""
        for peer in self._peers.values():
            if peer.is_of_this_job or not peer.has_left:
                peer.refresh()
        return [peer for peer in self._peers.values() if peer.is_of_this_job and peer.manifest]
