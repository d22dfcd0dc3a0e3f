"""Which process was meant to be a rank that has not called `init_process_group`."""

from .job import Job
from .world import Process, World

_MEETING = ("MASTER_ADDR", "MASTER_PORT")


def process_of(job: Job, world: World, rank: int) -> Process | None:
    if rank in world.ranks:
        return world.ranks[rank]
    by_rank = world.remember(("assigned_ranks", world), lambda: _candidates(job, world))
    return by_rank.get(rank) or by_rank.get(None)


def _candidates(job: Job, world: World) -> dict[int | None, Process]:
    """By assigned rank, the first that is alive or else the last. Under None, a child that may become any rank."""
    peers = _Peers(world)
    by_rank: dict[int | None, Process] = {}
    any_child_may_be_it = _parent_waits(job, list(world.ranks.values()))
    for process in job.processes:
        is_assigned = process.assigned_rank is not None or (process.role.is_child and any_child_may_be_it)
        if is_assigned and process not in peers.all and peers.were_launched_with(process):
            known = by_rank.setdefault(process.assigned_rank, process)
            by_rank[process.assigned_rank] = process if known.is_over else known
    return by_rank


class _Peers:
    """The ranks that have come."""

    def __init__(self, world: World) -> None:
        self.all = set(world.ranks.values())
        self._pids = {(each.node, each.pid) for each in self.all}
        self._by_node: dict[str, Process] = {}
        self._started: dict[str, float] = {}
        self._shared_worlds: dict[World, bool] = {}
        for each in world.ranks.values():
            self._by_node.setdefault(each.node, each)
            self._started[each.node] = min(each.header.started, self._started.get(each.node, each.header.started))

    def were_launched_with(self, process: Process) -> bool:
        peer = self._by_node.get(process.node) or next(iter(self._by_node.values()))
        same_job = (process.attempt, program_of(process)) == (peer.attempt, program_of(peer))
        if process.role.is_launcher or not same_job:
            return False
        if process.node != peer.node:  # only its launcher can say that it belongs here
            meeting = [[each.header.environment.get(name) for name in _MEETING] for each in (process, peer)]
            return (
                process.world is None
                and "TORCHELASTIC_RUN_ID" in process.header.environment
                and meeting[0] == meeting[1]
            )
        if (earlier := process.world) is not None:  # a rank of an earlier group of these very processes
            if earlier not in self._shared_worlds:
                self._shared_worlds[earlier] = not self.all.isdisjoint(earlier.ranks.values())
            return self._shared_worlds[earlier]
        if (process.node, process.header.parent) in self._pids:
            return True
        if process.header.parent != peer.header.parent:
            return False
        if "TORCHELASTIC_RUN_ID" in process.header.environment:
            return process.header.environment["TORCHELASTIC_RUN_ID"] == peer.header.environment.get(
                "TORCHELASTIC_RUN_ID"
            )
        # One parent may start several jobs in turn: a process that ended before this one began is not of it.
        end = process.ending.end or process.ending.exit
        return end is None or end.time >= self._started[process.node]


def program_of(process: Process) -> str:
    """The script or module, however its path is written."""
    words = [word for word in process.header.program if not word.startswith("-")]
    return "" if process.role.is_child or not words else words[0].rpartition("/")[2]


def _parent_waits(job: Job, peers: list[Process]) -> bool:
    """A parent that waits for one of these to exit starts no more of them."""
    parent = job.find(peers[0].node, peers[0].header.parent)
    joined = parent.now.joining if parent and parent.now else None
    return any(peer.pid == joined for peer in peers)
