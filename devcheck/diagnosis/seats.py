"""Which process was meant to be a rank that has not called `init_process_group`."""

from .job import Job
from .world import Process, World

_MEETING = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


def holder(job: Job, world: World, rank: int) -> Process | None:
    if rank in world.ranks:
        return world.ranks[rank]
    peers = list(world.ranks.values())
    siblings = [each for each in job.processes if each not in peers and _launched_with(each, peers)]
    seated = [each for each in siblings if each.seat == rank]
    if not seated and _parent_waits(job, peers):
        seated = [each for each in siblings if each.is_child and each.seat is None]
    return next((each for each in seated if not each.is_over), seated[-1] if seated else None)


def _launched_with(process: Process, peers: list[Process]) -> bool:
    peer = next((each for each in peers if each.node == process.node), peers[0])
    if process.node != peer.node:  # only its launcher can say that it belongs here
        meeting = [[each.header.seat.get(name) for name in _MEETING] for each in (process, peer)]
        seated = process.world is None and "TORCHELASTIC_RUN_ID" in process.header.seat
        return seated and meeting[0] == meeting[1] and _program(process) == _program(peer)
    same_job = (process.node, process.attempt, _program(process)) == (peer.node, peer.attempt, _program(peer))
    if process.is_launcher or not same_job:
        return False
    if process.world is not None:  # a rank of an earlier group of these very processes
        return any(each in process.world.ranks.values() for each in peers)
    if any(process.header.parent == each.pid for each in peers):
        return True
    if process.header.parent != peer.header.parent:
        return False
    if "TORCHELASTIC_RUN_ID" in process.header.seat:
        return process.header.seat["TORCHELASTIC_RUN_ID"] == peer.header.seat.get("TORCHELASTIC_RUN_ID")
    # One parent may start several jobs in turn: a process that ended before this one began is not of it.
    end = process.end or process.exit
    return end is None or end.time >= min(each.header.started for each in peers if each.node == process.node)


def _program(process: Process) -> str:
    """The script or module, however its path is written."""
    words = [word for word in process.header.program if not word.startswith("-")]
    return "" if process.is_child or not words else words[0].rpartition("/")[2]


def _parent_waits(job: Job, peers: list[Process]) -> bool:
    """A parent that waits for one of these to exit starts no more of them."""
    parent = job.find(peers[0].node, peers[0].header.parent)
    joined = parent.now.joining if parent and parent.now else None
    return any(peer.pid == joined for peer in peers)
