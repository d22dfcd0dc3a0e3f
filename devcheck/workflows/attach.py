"""`devcheck attach`: the stacks of a job that devcheck did not start."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ..checks import wording
from ..checks.outcome import outcome_of
from ..checks.verdict import diagnose
from ..errors import DevcheckError
from ..model.gpus import Survey
from ..model.job import Job
from ..protocol.values import Stack
from ..report.run import Run
from ..report.terminal import Terminal
from ..sources import nvml, running_jobs
from ..sources.disk import read_scripts
from ..supervisor import folder
from . import output

SAMPLES, BETWEEN_SAMPLES_S = 3, 0.5


def attach(pid: int, out: Path | None, json_file: Path | None) -> None:
    output.require_writable(json_file)
    run, terminal = folder.new_run("attach", []), Terminal()
    run.environment = {}  # devcheck's own says nothing about that job
    try:
        job = _examine(psutil.Process(pid), run)
    except psutil.AccessDenied as error:
        raise DevcheckError(running_jobs.no_permission(psutil.Process(error.pid or pid))) from None
    except psutil.Error as error:
        raise DevcheckError(
            f"there is no process with the PID {getattr(error, 'pid', pid)}: it may have ended"
        ) from None
    run.outcome, run.finished = outcome_of(job, diagnose(job).conclusions), True
    for finding in run.outcome.findings:
        terminal.found(finding)
    run_folder = folder.create(out)
    folder.save(run_folder, run)
    terminal.conclude(run.outcome, folder.shown(run_folder), attached=True)
    output.publish(json_file, run)


def _examine(given: psutil.Process, run: Run) -> Job:
    ranks = running_jobs.find_ranks(given)
    if not ranks:
        # Either raises if the process may not be read, which is then the better message.
        running_jobs.spy(given) if "python" in given.name() else given.environ()
        raise DevcheckError(f"PID {given.pid} is no rank of a torch.distributed job, and has none below it")
    run.command, job = running_jobs.launcher_of(ranks).cmdline(), Job(folder=ranks[0].cwd())
    with ThreadPoolExecutor(8) as pool:
        samples = [list(pool.map(running_jobs.spy, ranks))]
        for _ in range(SAMPLES - 1):
            time.sleep(BETWEEN_SAMPLES_S)
            samples.append(list(pool.map(running_jobs.spy, ranks)))
    numbers, notices = running_jobs.number_ranks(ranks, samples[0])
    seen = job.outside
    seen.stacks = {rank: running_jobs.stack_sample([each[at] for each in samples]) for at, rank in enumerate(numbers)}
    seen.sees_all_ranks = running_jobs.is_whole_job(ranks)
    if (size := running_jobs.largest_setting(ranks, "LOCAL_WORLD_SIZE")) > len(ranks):
        notices.append(f"this node should have {size} ranks, and only {len(ranks)} are alive")
    elif not seen.sees_all_ranks:
        notices.append(f"devcheck sees only {wording.ranks(numbers)}, which may wait for ranks on another node")
    job.notices = dict.fromkeys([*notices, "this is evidence from stack samples, not proof; the job is still running"])
    run.survey = seen.survey = _survey_of({process.pid: rank for process, rank in zip(ranks, numbers, strict=True)})
    job.versions = _versions(seen.stacks[numbers[0]].frames)
    job.scripts.mention(tuple(frame for each in seen.stacks.values() for frame in each.users))
    read_scripts(job.scripts)
    return job


def _survey_of(ranks: dict[int, int]) -> Survey:
    """With only these processes, given by PID."""
    survey = nvml.survey()
    for gpu in survey.gpus:
        gpu.processes = [each for each in gpu.processes if each.pid in ranks]
        for each in gpu.processes:
            each.rank = ranks[each.pid]
    return survey


def _versions(frames: Stack) -> dict[str, str]:
    """Of the job's environment, which need not be devcheck's."""
    return folder.package_versions(
        [frame.file.rpartition("/torch/")[0] for frame in frames if "/torch/" in frame.file][:1]
    )
