"""What devcheck could not see. A job with such a gap is never called clean."""

from ..frameworks.registry import OLDEST, is_too_old
from ..model.failures.emulation import is_unemulated, limit_in
from ..model.job import Job
from ..model.ranks import process_of
from ..model.world import World
from ..protocol.collectives import UnwatchedRecord
from ..protocol.encoding import VERSION
from ..protocol.processes import FaultRecord
from . import wording

_WHY_UNSEEN = "`python -I`, `-E` or `-S`, or a reset PYTHONPATH, keeps devcheck's agent out"
_WHY_OUT_OF_REACH = "their nodes cannot reach the run folder or devcheck; use `srun devcheck watch --out SHARED -- …`"
_NOT_CHECKED = "so this job was not fully checked"


def gaps(job: Job, has_succeeded: bool) -> list[str]:
    found = [*filter(None, [limit_met(job), _lost_records(job)]), *_unwatched(job)]
    for world in job.worlds:
        if missed := [rank for rank in _unseen(world) if world.is_local(rank) and not _never_joined(job, world, rank)]:
            found.append(f"devcheck could not observe {wording.ranks(missed)}: {_WHY_UNSEEN}")
        elif _unseen(world) and _is_started_by_srun(job, world):
            found.append(f"devcheck could not observe {wording.ranks(_unseen(world))}: {_WHY_OUT_OF_REACH}")
    if job.outside.unobserved and not found:
        found.append(f"devcheck could not observe the torch process `{job.outside.unobserved[0]}`: {_WHY_UNSEEN}")
    with_torch = [each for each in job.processes if each.role.runs_torch or each.world]
    # A command that fails may have ended before it came to torch.
    if not found and all(each.role.is_launcher for each in with_torch) and (has_succeeded or with_torch):
        found.append(f"devcheck saw no torch process, so nothing was checked; if there was one, {_WHY_UNSEEN}")
    return found


def limit_met(job: Job) -> str:
    """What ended a process that virtual GPUs cannot run, if anything did."""
    if is_unemulated(job):
        return "virtual GPUs could not be set up on this release of torch: this is devcheck's limit"
    for process in job.processes if job.setting.virtual else []:
        if (failure := process.ending.failure) and (what := limit_in(failure)):
            where = "".join(f", at {frame.file.rpartition('/')[2]}:{frame.line}" for frame in failure.frames[:1])
            return f"virtual GPUs cannot run {what}{where}: this is devcheck's limit, not a fault of the script"
    return ""


def old_releases(job: Job) -> list[str]:
    if not is_too_old("torch", release := job.versions.get("torch", "")):
        return []
    return [f"this job runs torch {release}, and devcheck needs {OLDEST['torch']} or newer to see all that it does"]


def partial_view(job: Job) -> list[str]:
    """What is out of sight by design, and no gap."""
    sequences = (each for world in job.worlds for each in world.sequences.values() if each.kind != "creation")
    unread = sum(each.unread for each in sequences)
    deleted = f"{wording.count(unread, 'earlier collective')} could not be compared, as only the latest are kept"
    return [deleted] * bool(unread) + [
        f"devcheck sees only {wording.ranks(world.ranks)} of {world.size}, and claims nothing about the others"
        for world in job.worlds
        if any(not world.is_local(rank) for rank in _unseen(world)) and not _is_started_by_srun(job, world)
    ]


def _lost_records(job: Job) -> str:
    if faults := job.events(FaultRecord):
        return f"devcheck's agent failed in `{faults[0].record.where}`, {_NOT_CHECKED}"
    if any(process.header.version > VERSION for process in job.processes):
        return f"a rank's records are from a newer devcheck, {_NOT_CHECKED}: use one release on every node"
    if any(process.blind for process in job.processes):
        return f"a rank's records are incomplete (is the disk full?), {_NOT_CHECKED}"
    if any(process.trace.has_unread and not process.node for process in job.processes):
        return f"devcheck fell so far behind that records were deleted unread, {_NOT_CHECKED}"
    return ""


def _unwatched(job: Job) -> list[str]:
    names = (each.record.operator or f"the backend {each.record.backend}" for each in job.events(UnwatchedRecord))
    return [
        f"devcheck watches the usual collectives of gloo and NCCL, and cannot check {name}"
        for name in dict.fromkeys(names)
    ]


def _is_started_by_srun(job: Job, world: World) -> bool:
    """By one inside the command, which then answers for the ranks on other nodes too."""
    steps = (each.header.environment.get("SLURM_STEP_ID") for each in world.ranks.values())
    return any(step not in (None, job.setting.slurm_step) for step in steps)


def _never_joined(job: Job, world: World, rank: int) -> bool:
    """NCCL lets a rank through `init_process_group` while another has yet to call it, and that one may never."""
    process = process_of(job, world, rank)
    return "nccl" in world.whole.backend and process is not None and process.role.runs_torch


def _unseen(world: World) -> list[int]:
    return [rank for rank in range(world.size) if rank not in world.ranks] if world.joined else []
