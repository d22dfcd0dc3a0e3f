"""Records take a bounded amount of disk, and a job does not suffer when their folder is full or gone."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import GATE, Running, forking_script, open_gate, script

from devcheck.agent.writing.segments import MOST_BYTES

pytestmark = pytest.mark.slow

# Each call is new, and long enough to fill several segments quickly.
NEW_CALLS = """
def issue(count):
    for at in range(count):
        exec(f"def {'f' * 2000}{at}(): dist.all_reduce(torch.ones(1 + {at} % 7))\\n{'f' * 2000}{at}()", globals())
"""
FAULT = "\nif rank == 0:\n    dist.all_reduce(torch.ones(9), group=side)  # <-\ndist.barrier()"
needs_mounts = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")


def used(folder=".devcheck"):
    return sum(path.stat().st_size for path in Path(folder).rglob("*.jsonl"))


def test_ever_new_calls_stay_under_the_cap_and_a_later_hang_is_found():
    forking_script(NEW_CALLS + "side = dist.new_group()\nissue(3000)" + FAULT)
    done = Running.watch("python", "train.py").finish()
    done.assert_blames("missing-collective")
    assert used() < MOST_BYTES and not done.document["gaps"] and done.document["collectives"] == 3003
    assert len(list(Path(".devcheck").rglob("*.[1-9]*.jsonl"))) == 2


def test_the_cap_holds_while_devcheck_is_stopped_and_it_then_says_what_it_missed():
    body = "side = dist.new_group()\nprint('ready', flush=True)\ngate('go')\nissue(3000)\nprint('issued', flush=True)"
    forking_script(GATE + NEW_CALLS + body + FAULT)
    running = Running.watch("python", "train.py")
    running.until("ready", 2)
    running.process.send_signal(signal.SIGSTOP)
    open_gate("go")
    running.until("issued", 2)
    while_stopped = used()
    running.process.send_signal(signal.SIGCONT)
    done = running.finish()
    done.assert_blames("missing-collective")
    assert while_stopped < 2 * 1.25 * MOST_BYTES and "deleted unread" in done.document["gaps"][0]


def test_the_folders_of_long_jobs_on_two_nodes_are_merged_from_their_latest_records():
    joining = "rank = int(os.environ['RANK'])\n"
    joining += f"dist.init_process_group('gloo', 'file://{Path.cwd()}/store', rank=rank, world_size=2)\n"
    script(
        NEW_CALLS + joining + "issue(3000)\ndist.all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][rank]))"
    )
    places = [os.environ | {"RANK": str(rank), "SLURM_PROCID": str(rank)} for rank in (0, 1)]
    nodes = [
        Running("watch", "--out", f"node{at}", "--", "python", "train.py", env=each) for at, each in enumerate(places)
    ]
    assert [node.finish().status for node in nodes] == [0, 0] and used("node0") < 1.25 * MOST_BYTES
    report = subprocess.check_output(["devcheck", "report", "node0", "node1"], text=True)
    assert "error[collective-mismatch]" in report and "agreed on 3,000" in report and "could not be compared" in report


def on_a_small_disk(size):
    os.mkdir("small")
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none small && exec "$@"', "sh"]


@needs_mounts
def test_on_a_small_disk_the_space_is_left_to_the_job():
    saving = "time.sleep(0.5)\ndist.barrier()\nrank or torch.save(torch.ones(450_000), 'small/last.pt')\nprint('saved')"
    forking_script("for size in range(4000):\n    dist.all_reduce(torch.ones(size))\n" + saving)
    done = Running("watch", "--out", "small", "--", "python", "train.py", inside=on_a_small_disk("2m")).finish()
    assert done.stdout.count("saved\n") == 2 and done.status in (0, 2)  # on a busy machine devcheck may fall behind


@needs_mounts
def test_records_that_meet_a_full_disk_give_their_space_back():
    forking_script(
        NEW_CALLS + "open('small/filler', 'wb').write(bytes(1 << 20))\nissue(500)\ntime.sleep(0.5)\n"
        "print('free', os.statvfs('small').f_bavail * os.statvfs('small').f_frsize >> 10)",
        ranks=1,
    )
    done = Running("watch", "--out", "small", "--", "python", "train.py", inside=on_a_small_disk("1100k")).finish()
    assert int(done.stdout.partition("free ")[2].split()[0]) > 50 and "not fully checked" in done.stdout


@pytest.mark.parametrize("gone", ["runs", "work"])
def test_a_folder_that_vanishes_is_named_at_once_and_the_job_runs_on(gone, tmp_path):
    body = f"print('ready', flush=True)\ngate({str(tmp_path / 'go')!r})\ndist.barrier()\nprint('finished', flush=True)"
    job = os.path.abspath(forking_script(GATE + body + "\nos._exit(0)"))
    os.mkdir("work")
    running = Running("watch", "--out", tmp_path / "runs", "--", "python", job, cwd="work")
    running.until("ready", 2)
    shutil.rmtree(gone)
    assert ("run folder" if gone == "runs" else "working folder") in running.until("has vanished")
    open_gate("go")
    done = running.finish()
    assert done.stdout.count("finished") == 2 and "Traceback" not in done.stdout
    assert done.status == (2 if gone == "runs" else 0) and list(Path("runs").glob("*/run.json"))


def test_read_segments_are_deleted_although_a_late_rank_seemed_to_be_on_another_node():
    late = "import glob\nrank = os.fork() and 1\n"
    late += "while rank and not glob.glob('.devcheck/*/node.json'):\n    time.sleep(0.01)\n"
    joining = f"dist.init_process_group('gloo', 'file://{Path.cwd()}/store', rank=rank, world_size=2)\n"
    script(NEW_CALLS + late + joining + "issue(1000)\ndist.barrier()\nrank and os.wait()\nos._exit(0)")
    Running.watch("python", "train.py").finish().assert_clean()
    assert len(list(Path(".devcheck").rglob("*.[1-9]*.jsonl"))) == 2
