"""Whole commands under `devcheck watch`, with their own launchers."""

import os
import re
import shutil
import signal
import textwrap
from pathlib import Path

import psutil
import pytest
from on_standin import HELPERS, SIZES_ON_THE_HOST
from support import GATE, Running, open_gate, script, torchrun, watch

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("standin")]

JOINING = """
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
dist.barrier()
"""


def job(body):
    return [*torchrun(), script(GATE + HELPERS + JOINING + textwrap.dedent(body))]


def test_the_hang_scenario_on_gpus_is_diagnosed_and_stopped():
    text = (Path(__file__).parents[2] / "scenarios/ddp-hang/buggy.py").read_text()
    text = text.replace('accelerator="cpu"', 'accelerator="gpu"').replace("compute()", "compute()  # <-")
    Path("train.py").write_text("import torch\n" + SIZES_ON_THE_HOST + text)
    done = watch("python", "train.py")
    done.assert_blames("missing-collective")
    assert (done.status, done.document["stopped"]) == (1, "proof") and "syncs `val_acc`" in done.stderr


@pytest.mark.parametrize(
    "waiting",
    [
        "dist.all_reduce(ones()); ones().cpu()",
        "os.putenv('STANDIN_SLEEPY', '1'); dist.barrier()",
        "work = dist.all_reduce(ones(), async_op=True)\nwhile not work.is_completed(): sum(range(100))",
        "dist.send(ones(), 1) if rank == 0 else dist.recv(ones(), 0)",
    ],
)
def test_a_long_wait_gets_one_note_and_keeps_it_until_it_ends(waiting):
    # The late rank reports when the note has stood for some time.
    late = "if rank == 1:\n    gate('noted')\n    time.sleep(3)\n    print('later', flush=True)\n    gate('go')\n"
    running = Running.watch(*job(late + waiting + "\ndist.destroy_process_group()"), options=["--stall-after", "1"])
    assert "for rank 1" in running.until("note[stall]")
    open_gate("noted")
    running.until("later")
    assert "withdrawn" not in running.output
    open_gate("go")
    done = running.finish()
    done.assert_clean()
    assert done.stderr.count("withdrawn") == 1


def test_a_hang_that_a_thread_may_undo_is_reported_and_the_job_runs_on():
    running = Running.watch(
        *job("""
        other, side, data = dist.new_group(), torch.cuda.Stream(), ones()
        dist.barrier(other)
        def help_out():
            gate("go")
            with torch.cuda.stream(side):
                dist.all_reduce(data, group=other)
        if rank == 0:
            threading.Thread(target=help_out).start()
        else:
            dist.all_reduce(data, group=other)
            data.cpu()
        dist.barrier()
        """)
    )
    running.until("lets the job run on, because rank 0 has another thread")
    open_gate("go")
    running.finish().assert_clean()


def test_ranks_whose_native_stacks_were_read_run_on_and_get_their_signals():
    running = Running.watch(
        *job("""
        groups, data, heard = [dist.new_group() for _ in range(2)], ones(), []
        [dist.barrier(each) for each in groups]
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        dist.all_reduce(data, group=groups[rank], async_op=True)
        os.write(1, b"ready %d\\n" % os.getpid())  # in one piece, as both ranks write at once
        while not heard:
            time.sleep(0.3)
        dist.all_reduce(data, group=groups[1 - rank], async_op=True)
        dist.destroy_process_group()
        """),
        options=["--stall-after", "2"],
    )
    running.until("ready", 2)
    running.until("in `all_reduce()`")
    for pid in re.findall(r"ready (\d+)", running.output):
        psutil.Process(int(pid)).send_signal(signal.SIGUSR1)
    running.finish().assert_clean()


def test_the_leading_node_has_the_others_read_their_ranks_native_stacks():
    crossing = """
groups = [dist.new_group() for _ in range(2)]
[dist.barrier(each) for each in groups]
dist.all_reduce(ones(), group=groups[rank])
ones()[0].item()
"""
    meeting = f'"nccl", "file://{Path.cwd()}/store", rank=rank, world_size=2'
    script(HELPERS + JOINING.replace('"nccl"', meeting) + crossing)
    places = [{"RANK": str(rank), "SLURM_PROCID": str(rank)} for rank in (0, 1)]
    tasks = [Running("watch", "--out", "shared", "--", "python", "train.py", env=os.environ | each) for each in places]
    for done in [task.finish() for task in tasks]:
        assert done.status == 1 and "error[deadlock]" in done.stderr and "stopped the job" in done.stderr


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace, to take ptrace away from devcheck")
def test_without_native_stacks_a_barrier_is_still_proved_and_an_item_is_a_note():
    traced = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=reboot", "--output=/dev/null"]
    crossing = "groups = [dist.new_group() for _ in range(2)]\n[dist.barrier(each) for each in groups]\n"
    done = watch(*traced, *job(crossing + "dist.barrier(groups[rank])"))
    assert (done.codes, done.status) == (["deadlock"], 1)
    reading = job(crossing + "dist.all_reduce(ones(), group=groups[rank])\nones()[0].item()")
    running = Running.watch(*traced, *reading, options=["--stall-after", "2", "--grace", "0"])
    running.until("note[stall]")
    running.process.terminate()
    done = running.finish()
    assert done.codes == ["stall"] and "cannot read a rank's native stack" in done.stderr


@pytest.mark.parametrize(
    ("body", "gap"),
    [
        (
            "library = torch.library.Library('c10d', 'FRAGMENT')\nlibrary.define('rotate_(Tensor(a!) data) -> ()')\n"
            "library.impl('rotate_', lambda data: None, 'CPU')\n" + JOINING + "torch.ops.c10d.rotate_(torch.ones(1))",
            "the operator `c10d::rotate_`",
        ),
        (
            "dist.init_process_group('gloo')\n"
            "dist.Backend.register_backend('mine', lambda *given: dist.ProcessGroupGloo(*given), devices=['cpu'])\n"
            + "dist.all_reduce(torch.ones(1), group=dist.new_group(backend='mine'))",
            "the backend mine",
        ),
    ],
)
def test_what_devcheck_does_not_know_is_a_stated_gap(body, gap):
    done = watch(*torchrun(), script(body + "\ndist.destroy_process_group()"))
    assert (done.status, done.codes, done.document["status"]) == (2, [], 0) and f"cannot check {gap}" in done.stderr
