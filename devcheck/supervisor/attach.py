"""`devcheck attach`: the stacks of a job that devcheck did not start."""

import contextlib
import json
import os
import subprocess
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ..diagnosis import wording
from ..diagnosis.evidence import Sighting, evidence_finding
from ..diagnosis.occupancy import strays
from ..diagnosis.records import Frame, Stack
from ..diagnosis.source import Sources
from ..errors import DevcheckError
from ..report.run import GpuTable, Holding, Outcome, RankText, Run
from . import nvml, tree
from .folder import package_versions
from .journals import read_source

SAMPLES, BETWEEN_SAMPLES_S = 3, 0.5
_BACKEND_THREADS = ("gloo", "nccl")


def examine(pid: int, run: Run) -> Outcome:
    try:
        given = psutil.Process(pid)
        ranks = _find_ranks(given)
        if not ranks:
            _spy(given) if "python" in given.name() else given.environ()
            raise DevcheckError(f"PID {pid} is no rank of a torch.distributed job, and has none below it")
        run.command, sources = _launcher(ranks).cmdline(), Sources(ranks[0].cwd())
        with ThreadPoolExecutor(8) as pool:
            samples = [list(pool.map(_spy, ranks))]
            for _ in range(SAMPLES - 1):
                time.sleep(BETWEEN_SAMPLES_S)
                samples.append(list(pool.map(_spy, ranks)))
        numbers, notices = _number(ranks, samples[0])
        size, whole_job = _setting(ranks, "LOCAL_WORLD_SIZE"), _is_whole_job(ranks)
    except psutil.AccessDenied as error:
        raise DevcheckError(_no_permission(psutil.Process(error.pid or pid))) from None
    except psutil.Error as error:
        raise DevcheckError(
            f"there is no process with the PID {getattr(error, 'pid', pid)}: it may have ended"
        ) from None
    sightings = {number: _sighting([sample[at] for sample in samples]) for at, number in enumerate(numbers)}
    sources.texts.update({frame.file: read_source(frame.file) for each in sightings.values() for frame in each.users})
    if size > len(ranks):
        notices.append(f"this node should have {size} ranks, and only {len(ranks)} are alive")
    elif not whole_job:
        notices.append(f"devcheck sees only {wording.ranks(numbers)}, which may wait for ranks on another node")
    run.survey = survey = nvml.survey()
    rank_of = {process.pid: number for process, number in zip(ranks, numbers, strict=True)}
    for gpu in survey.gpus:
        gpu.processes = [each for each in gpu.processes if each.pid in rank_of]
    found, unknowns = strays(survey)
    holdings = [
        Holding(rank_of[each.pid], gpu.number, each.used_bytes) for gpu in survey.gpus for each in gpu.processes
    ]
    return Outcome(
        findings=[*evidence_finding(sightings, sources, whole_job), *found],
        notices=[*notices, "this is evidence from stack samples, not proof; the job is still running"],
        gpus=GpuTable("real" if survey.gpus else "none", holdings, survey.unknowns + unknowns),
        ranks=len(ranks),
        versions=_versions(sightings[numbers[0]].frames),
        tracebacks=[RankText(who, each.text) for who, each in Sighting.folded(sightings)],
    )


def _has_backend(process: psutil.Process) -> bool:
    """A fork has none of its parent's threads, which tells a rank from its DataLoader's workers."""
    with contextlib.suppress(OSError):
        names = [path.read_text().lower() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
        return any(word in name for name in names for word in _BACKEND_THREADS)
    return False


def _seat(process: psutil.Process) -> tuple[int | None, int | None, str]:
    with contextlib.suppress(psutil.Error):
        return nvml.seat_of(process, process.environ())
    return None, None, ""


def _is_rank(process: psutil.Process) -> bool:
    """Before it has joined, a rank is the topmost Python that its launcher has given its number."""
    rank, parent = _seat(process)[0], process.parent()
    inherited = parent is not None and tree.runs_python(parent) and _seat(parent)[0] == rank
    return _has_backend(process) or (rank is not None and tree.runs_python(process) and not inherited)


def _find_ranks(given: psutil.Process) -> list[psutil.Process]:
    """From a rank, its launcher is the nearest ancestor that has other ranks below it."""
    own = psutil.Process()
    inside = next((each for each in [given, *given.parents()[:1]] if _is_rank(each)), None)
    job = _seat(inside)[2] if inside else None
    for top in [inside, *inside.parents()[:2]] if inside else [given]:
        family = [each for each in [top, *top.children(recursive=True)] if each != own and tree.is_alive(each)]
        ranks = [each for each in family if _is_rank(each) and job in (None, _seat(each)[2])]
        if len(ranks) > 1:
            break
    if len({_seat(each)[2] for each in ranks}) > 1:
        raise DevcheckError(f"several jobs run below PID {given.pid}: give the PID of one of its ranks")
    return sorted(ranks, key=lambda each: each.pid)


def _launcher(ranks: list[psutil.Process]) -> psutil.Process:
    """Under Lightning that is the first rank itself."""
    parent = ranks[0].parent()
    return parent if parent and tree.runs_python(parent) and parent in ranks[-1].parents() else ranks[0]


def _setting(ranks: list[psutil.Process], name: str) -> int:
    values = (each.environ().get(name, "") for each in ranks)
    return max((int(value) for value in values if value.isdecimal()), default=0)


def _is_whole_job(ranks: list[psutil.Process]) -> bool:
    """Where no launcher has told its size, a connection to another address may be to a rank."""
    if size := _setting(ranks, "WORLD_SIZE") or _setting(ranks, "SLURM_NTASKS"):
        return size == len(ranks)
    return all(link.raddr.ip == link.laddr.ip for each in ranks for link in each.net_connections("tcp") if link.raddr)


def _spy(process: psutil.Process) -> list[dict]:
    """The main thread's frames, innermost first. Reading without pausing leaves the job as it is."""
    program = Path(sysconfig.get_path("scripts"), "py-spy")
    command = [str(program), "dump", "--json", "--locals", "--nonblocking", "--pid", str(process.pid)]
    for _ in range(3):  # a running process can change under the reading
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            threads = json.loads(done.stdout)
            main = next((each for each in threads if each["thread_name"] == "MainThread"), threads[0])
            return main["frames"]
        if "permission" in done.stderr.lower() or "not permitted" in done.stderr.lower():
            raise psutil.AccessDenied(process.pid)
    process.status()
    raise DevcheckError(f"py-spy cannot read PID {process.pid}: {done.stderr.strip().partition(chr(10))[0]}")


def _sighting(taken: list[list[dict]]) -> Sighting:
    stacks = [tuple(Frame(frame["filename"], frame["line"], frame["name"]) for frame in each) for each in taken]
    in_c10d = [frame for frame in taken[-1] if frame["filename"].endswith("distributed_c10d.py")]
    given = {each["name"]: str(each["repr"]) for frame in in_c10d for each in frame["locals"] or []}
    is_message = any(frame["name"] in ("send", "recv") for frame in in_c10d)
    peer = next((int(given[name]) for name in ("src", "dst") if is_message and given.get(name, "").isdecimal()), None)
    return Sighting(stacks[-1], len(set(stacks)) == 1, peer, _names_group(taken[-1], stacks[-1]))


def _names_group(frames: list[dict], stack: Stack) -> bool:
    """Whether the user's own call was given a group. torch's decorator still has the arguments as they were passed."""
    users = Sighting(stack, still=True).users
    below = frames[: stack.index(users[0])][-1:] if users else []
    is_direct = any(frame["filename"].endswith(("c10d_logger.py", "distributed_c10d.py")) for frame in below)
    return is_direct and any(
        "ProcessGroup" in str(each["repr"])
        for each in below[0]["locals"] or []
        if each["arg"] or each["name"] in ("args", "kwargs")
    )


def _versions(frames: Stack) -> dict[str, str]:
    """Of the job's environment, which need not be devcheck's."""
    return package_versions([frame.file.rpartition("/torch/")[0] for frame in frames if "/torch/" in frame.file][:1])


def _number(ranks: list[psutil.Process], stacks: list[list[dict]]) -> tuple[list[int], list[str]]:
    numbers = []
    for process, stack in zip(ranks, stacks, strict=True):
        spawned = [frame for frame in stack if frame["filename"].endswith("multiprocessing/spawn.py")]
        told = [each["repr"] for frame in spawned for each in frame["locals"] or [] if each["name"] == "i"]
        told += [each["repr"] for frame in stack[::-1] for each in frame["locals"] or [] if each["name"] == "rank"]
        number = _seat(process)[0]
        numbers.append(next((int(each) for each in told if str(each).isdecimal()), -1) if number is None else number)
    if -1 in numbers or len(set(numbers)) < len(numbers):
        return list(range(len(ranks))), [
            "the ranks' numbers are not known, so they are counted in the order of their PIDs"
        ]
    return numbers, []


def _no_permission(process: psutil.Process) -> str:
    status = Path(f"/proc/{process.pid}/status").read_text()
    scope_file = Path("/proc/sys/kernel/yama/ptrace_scope")
    scope = int(scope_file.read_text()) if scope_file.exists() else 0
    return f"no permission to read PID {process.pid}: " + ptrace_remedy(
        is_root=os.geteuid() == 0,
        same_user=process.uids().real == os.getuid(),
        scope=scope,
        traced="TracerPid:\t0\n" not in status,
    )


def ptrace_remedy(is_root: bool, same_user: bool, scope: int, traced: bool) -> str:
    sudo = 'run `sudo "$(command -v devcheck)" attach PID`'
    if scope == 3:
        return "this kernel forbids ptrace until it reboots (ptrace_scope is 3); start the job under `devcheck watch`"
    if is_root:
        return "this container lacks the right to ptrace; attach from its host, or start it with `--cap-add SYS_PTRACE`"
    if not same_user:
        return f"it belongs to another user; attach as that user, or {sudo}"
    if scope:
        return f"ptrace_scope is {scope}; {sudo}, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`"
    return "a debugger holds it; detach that first" if traced else f"it has more privileges than you; {sudo}"
