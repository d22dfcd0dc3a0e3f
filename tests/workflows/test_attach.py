import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import devcheck, script, torchrun

from devcheck.sources.running_jobs import ptrace_remedy

JOB = """
def main(rank=None):
    meeting = None if rank is None else f"file://{{os.getcwd()}}/store?rank={{rank}}&world_size=3"
    dist.init_process_group("gloo", meeting)
    workers = iter(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="fork"))
    dist.barrier()
    os.write(1, f"{{os.getpid()}}\\n".encode())
    if dist.get_rank() == 1:
        {}  # <-
    dist.barrier()
if __name__ == "__main__":
    main() if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=3)
"""
SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
may_trace = pytest.mark.skipif(os.geteuid() != 0 and SCOPE.exists() and SCOPE.read_text() != "0\n", reason="no ptrace")


@contextlib.contextmanager
def hanging(launcher, line):
    with subprocess.Popen([*launcher, script(JOB.format(line))], stdout=subprocess.PIPE) as job:
        ranks = [int(job.stdout.readline()) for _ in range(3)]
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        try:
            yield job.pid, ranks
            assert all(each.is_running() and each.status() != psutil.STATUS_STOPPED for each in family)
        finally:
            [each.suspend() for each in family], [each.kill() for each in family]


@may_trace
@pytest.mark.parametrize("launcher", [torchrun(3), ["python"]])
def test_a_hang_is_read_from_the_launchers_pid_or_a_ranks_and_the_job_is_left_running(launcher):
    with hanging(launcher, "dist.all_reduce(torch.ones(1))") as (top, ranks):
        for pid in (top, ranks[-1]):
            done = devcheck("attach", pid, "--json", "result.json")
            done.assert_blames("missing-collective")
            assert "rank 1 calls `all_reduce()`, and ranks 0, 2 never do" in done.stderr and "not proof" in done.stderr
    assert "ranks 0, 2" in devcheck("report").stdout and "torch" in done.document["versions"]


@may_trace
def test_a_rank_that_is_only_slow_is_no_error():
    with hanging(torchrun(3), "time.sleep(600)") as (top, _):
        done = devcheck("attach", top, "--json", "result.json")
    done.assert_blames("stall")
    assert done.findings[0]["severity"] == "note"


@may_trace
def test_ranks_that_wait_for_one_that_cannot_be_seen_are_no_error():
    script("""
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=3, rank=int(os.environ["RANK"]))
        dist.barrier()
        os.write(1, b"ready\\n")
        [lambda: dist.recv(torch.ones(1), 2), dist.barrier, sys.stdin.read][dist.get_rank()]()
    """)
    nodes = ["RANK=0 python train.py & RANK=1 python train.py; wait", "RANK=2 python train.py; wait"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "WORLD_SIZE": "3"}}
    near, far = (subprocess.Popen(["sh", "-c", node], start_new_session=True, **pipes) for node in nodes)
    with near, far:
        near.stdout.readline(), near.stdout.readline()
        done = devcheck("attach", near.pid, "--json", "result.json")
        os.killpg(near.pid, signal.SIGKILL), os.killpg(far.pid, signal.SIGKILL)
    assert done.codes == ["stall"] and "sees only ranks 0-1" in done.stderr and "`recv()` from rank 2" in done.stderr


def test_a_pid_that_is_no_job_gets_one_line():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "is no rank" in devcheck("attach", other.pid).stderr
    done = devcheck("attach", other.pid)
    assert done.status == 2 and "there is no process" in done.stderr


@pytest.mark.parametrize(
    ("situation", "remedy"),
    [
        ((True, True, 0, False), "--cap-add SYS_PTRACE"),
        ((False, False, 0, False), "another user"),
        ((False, True, 1, False), "ptrace_scope=0"),
        ((True, True, 3, False), "under `devcheck watch`"),
    ],
)
def test_the_remedy_for_a_lack_of_permission_fits_the_situation(situation, remedy):
    assert remedy in ptrace_remedy(*situation)
