"""What devcheck has checked, and what it could not see. A job with such a gap is never called clean."""

from msgspec import Struct

from . import wording
from .emulation import limit_met
from .job import Job
from .samples import Batches, Steps, Weights
from .seats import holder
from .world import World

_WHY_UNSEEN = "`python -I`, `-E` or `-S`, or a reset PYTHONPATH, keeps devcheck's agent out"
_WHY_OUT_OF_REACH = "their nodes cannot reach the run folder or devcheck; use `srun devcheck watch --out SHARED -- …`"


class Checked(Struct):
    """What the checks for silent faults have compared across ranks."""

    replicas: int = 0  # of data-parallel models
    steps: int = 0  # of their optimizers; a sample of them is compared, and the last
    batches: int = 0
    omitted: list[str] = []  # what was not compared, and why


def checked(job: Job) -> Checked:
    result = Checked()
    for world in job.worlds:
        for (group, model), is_sharded in world.models.items():
            series = [each for key, each in world.series.items() if key[0] is group and key[1].startswith(f"{model} ")]
            steps = [each for each in series if isinstance(each, Steps) and each.rows]
            is_compared = bool(steps) or any(isinstance(each, Weights) and each.rows for each in series)
            batches = sum(each.rows for each in series if isinstance(each, Batches))
            result.replicas += len(group.members) * is_compared
            result.steps += sum(each.steps for each in steps)
            result.batches += batches
            reasons = {
                "the replicas of a sharded model": is_sharded,
                "the replicas of a model that was not seen to train": not is_sharded and not is_compared,
                "replicas that differ on purpose, as they were seen to come together": any(
                    each.are_averaged for each in steps
                ),
                "the batches of a model whose inputs were not seen": not batches,
            }
            result.omitted += [reason for reason, holds in reasons.items() if holds and reason not in result.omitted]
    if not any(world.models for world in job.worlds):
        result.omitted.append("steps, replicas and batches, as no model was seen to be data-parallel")
    return result


def gaps(job: Job, unobserved: list[str]) -> list[str]:
    """`unobserved` names the processes that loaded torch without the agent."""
    found = [limit] if (limit := limit_met(job)) else []
    if job.faults:
        found.append(f"devcheck's agent failed in `{job.faults[0].where}`, so this job was not fully checked")
    elif any(process.blind for process in job.processes):
        found.append("a rank's records are incomplete (is the disk full?), so this job was not fully checked")
    elif any(process.has_unread and not process.node for process in job.processes):
        found.append("devcheck fell so far behind that records were deleted unread, so this job was not fully checked")
    found += [
        f"devcheck watches the usual collectives of gloo and NCCL, and cannot check {name}" for name in job.unwatched
    ]
    for world in job.worlds:
        if missed := [rank for rank in _unseen(world) if world.is_local(rank) and not _never_joined(job, world, rank)]:
            found.append(f"devcheck could not observe {wording.ranks(missed)}: {_WHY_UNSEEN}")
        elif _unseen(world) and _is_started_by_srun(job, world):
            found.append(f"devcheck could not observe {wording.ranks(_unseen(world))}: {_WHY_OUT_OF_REACH}")
    if unobserved and not found:
        found.append(f"devcheck could not observe the torch process `{unobserved[0]}`: {_WHY_UNSEEN}")
    if not found and not any(process.runs_torch and not process.is_launcher for process in job.processes):
        found.append(f"devcheck saw no torch process, so nothing was checked; if there was one, {_WHY_UNSEEN}")
    return found


def remote_ranks(job: Job) -> list[str]:
    unread = sum(line.unread for world in job.worlds for line in world.lines.values() if line.kind != "creation")
    return [f"{wording.count(unread, 'earlier collective')} could not be compared, as only the latest are kept"] * bool(
        unread
    ) + [
        f"devcheck sees only {wording.ranks(world.ranks)} of {world.size}, and claims nothing about the others"
        for world in job.worlds
        if any(not world.is_local(rank) for rank in _unseen(world)) and not _is_started_by_srun(job, world)
    ]


def _is_started_by_srun(job: Job, world: World) -> bool:
    """By one inside the command, which then answers for the ranks on other nodes too."""
    return any(each.header.seat.get("SLURM_STEP_ID") not in (None, job.slurm_step) for each in world.ranks.values())


def _never_joined(job: Job, world: World, rank: int) -> bool:
    """NCCL lets a rank through `init_process_group` while another has yet to call it, and that one may never."""
    process = holder(job, world, rank)
    return "nccl" in world.whole.backend and process is not None and process.runs_torch


def _unseen(world: World) -> list[int]:
    return [rank for rank in range(world.size) if rank not in world.ranks] if world.joined else []
