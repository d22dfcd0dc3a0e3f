"""A job that has no agent: finding its ranks, and reading their stacks with py-spy."""

import contextlib
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import psutil

from ..errors import DevcheckError
from ..model.stack_samples import StackSample
from ..protocol import environment
from ..protocol.values import Frame, Stack
from .processes import is_alive, runs_python, told_place

_BACKEND_THREADS = ("gloo", "nccl")


def _has_backend(process: psutil.Process) -> bool:
    """A fork has none of its parent's threads, which tells a rank from its DataLoader's workers."""
    with contextlib.suppress(OSError):
        names = [path.read_text().lower() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")]
        return any(word in name for name in names for word in _BACKEND_THREADS)
    return False


def _told(process: psutil.Process) -> tuple[int | None, int | None, str]:
    with contextlib.suppress(psutil.Error):
        return told_place(process)
    return None, None, ""


def _is_rank(process: psutil.Process) -> bool:
    """Before it has joined, a rank is the topmost Python that its launcher has given its number."""
    rank, parent = _told(process)[0], process.parent()
    inherited = parent is not None and runs_python(parent) and _told(parent)[0] == rank
    return _has_backend(process) or (rank is not None and runs_python(process) and not inherited)


def find_ranks(given: psutil.Process) -> list[psutil.Process]:
    """From a rank, its launcher is the nearest ancestor that has other ranks below it."""
    own = psutil.Process()
    inside = next((each for each in [given, *given.parents()[:1]] if _is_rank(each)), None)
    job = _told(inside)[2] if inside else None
    for top in [inside, *inside.parents()[:2]] if inside else [given]:
        family = [each for each in [top, *top.children(recursive=True)] if each != own and is_alive(each)]
        ranks = [each for each in family if _is_rank(each) and job in (None, _told(each)[2])]
        if len(ranks) > 1:
            break
    if len({_told(each)[2] for each in ranks}) > 1:
        raise DevcheckError(f"several jobs run below PID {given.pid}: give the PID of one of its ranks")
    return sorted(ranks, key=lambda each: each.pid)


def launcher_of(ranks: list[psutil.Process]) -> psutil.Process:
    """Under Lightning that is the first rank itself."""
    parent = ranks[0].parent()
    return parent if parent and runs_python(parent) and parent in ranks[-1].parents() else ranks[0]


def largest_setting(ranks: list[psutil.Process], name: str) -> int:
    return max(environment.number_in(each.environ(), name) or 0 for each in ranks)


def is_whole_job(ranks: list[psutil.Process]) -> bool:
    """Where no launcher has told its size, a connection to another address may be to a rank."""
    if size := largest_setting(ranks, "WORLD_SIZE") or largest_setting(ranks, "SLURM_NTASKS"):
        return size == len(ranks)
    return all(link.raddr.ip == link.laddr.ip for each in ranks for link in each.net_connections("tcp") if link.raddr)


def spy(process: psutil.Process) -> list[dict]:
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


def stack_sample(taken: list[list[dict]]) -> StackSample:
    stacks = [tuple(Frame(frame["filename"], frame["line"], frame["name"]) for frame in each) for each in taken]
    in_c10d = [frame for frame in taken[-1] if frame["filename"].endswith("distributed_c10d.py")]
    given = {each["name"]: str(each["repr"]) for frame in in_c10d for each in frame["locals"] or []}
    is_message = any(frame["name"] in ("send", "recv") for frame in in_c10d)
    peer = next((int(given[name]) for name in ("src", "dst") if is_message and given.get(name, "").isdecimal()), None)
    return StackSample(stacks[-1], len(set(stacks)) == 1, peer, _names_group(taken[-1], stacks[-1]))


def _names_group(frames: list[dict], stack: Stack) -> bool:
    """Whether the user's own call was given a group. torch's decorator still has the arguments as they were passed."""
    users = StackSample(stack, still=True).users
    below = frames[: stack.index(users[0])][-1:] if users else []
    is_direct = any(frame["filename"].endswith(("c10d_logger.py", "distributed_c10d.py")) for frame in below)
    return is_direct and any(
        "ProcessGroup" in str(each["repr"])
        for each in below[0]["locals"] or []
        if each["arg"] or each["name"] in ("args", "kwargs")
    )


def number_ranks(ranks: list[psutil.Process], stacks: list[list[dict]]) -> tuple[list[int], list[str]]:
    numbers = []
    for process, stack in zip(ranks, stacks, strict=True):
        spawned = [frame for frame in stack if frame["filename"].endswith("multiprocessing/spawn.py")]
        told = [each["repr"] for frame in spawned for each in frame["locals"] or [] if each["name"] == "i"]
        told += [each["repr"] for frame in stack[::-1] for each in frame["locals"] or [] if each["name"] == "rank"]
        number = _told(process)[0]
        numbers.append(next((int(each) for each in told if str(each).isdecimal()), -1) if number is None else number)
    if -1 in numbers or len(set(numbers)) < len(numbers):
        return list(range(len(ranks))), [
            "the ranks' numbers are not known, so they are counted in the order of their PIDs"
        ]
    return numbers, []


def no_permission(process: psutil.Process) -> str:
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
