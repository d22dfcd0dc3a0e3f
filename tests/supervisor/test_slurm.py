"""Real Slurm, with two nodes that each have network, host name and PID namespaces of the test's own."""

import json
import os
import shutil
import subprocess
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from support import ADDRESSES, DEADLINE_S, GATE, marked_lines, script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="it needs slurmctld, slurmd, slurm-client, munge"),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0({addresses[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
NodeName=node0 NodeAddr={addresses[0]} CPUs=2
NodeName=node1 NodeAddr={addresses[1]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
JOINING = f"""
AWAITED = {{signal.SIGTERM, signal.SIGUSR1}} if os.path.exists("saves") else set()
signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)  # before there are other threads
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", "tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=int(os.environ["SLURM_NTASKS"]))
dist.barrier()
"""
HANG = "if rank == 1:\n    dist.all_reduce(torch.ones(1))  # <-\ndist.barrier()"
SAVING = """
open(f"ready-{rank}", "w").close()
heard = [signal.sigwaitinfo(AWAITED)]
while more := signal.sigtimedwait(AWAITED, 1):  # room for a signal that must not come
    heard.append(more)
with open(f"heard-{rank}", "w") as file:
    for each in heard:
        print(signal.Signals(each.si_signo).name, "devcheck" if each.si_pid == os.getppid() else "Slurm", file=file)
"""
BYSTANDER = """
import os, subprocess, time
def gate(name):
    while not os.path.exists(name):
        time.sleep(0.01)
gate("pid")
pid, other = int(open("pid").read()), None
while other is None or other.pid != pid:
    other and other.kill()
    with open("/proc/sys/kernel/ns_last_pid", "w") as last:  # of this node's own PID namespace
        last.write(str(pid - 1))
    other = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
open("bystander", "w").close()
gate("over")
print("bystander", other.poll())
"""
EACH_TASK = "srun sh -c 'exec devcheck watch --out shared --json $SLURM_PROCID.json -- python train.py'"
AROUND_SRUN = "devcheck watch --out shared --json 0.json -- srun python train.py"


def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def slurm(namespaces, tmp_path_factory):
    """Runs one of Slurm's commands on the first node."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, addresses=ADDRESSES))
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ADDRESSES[n]} node{n}\n" for n in (0, 1)))
    (folder / "cgroup.conf").write_text(
        "CgroupPlugin=cgroup/v1\n"
    )  # which, unlike v2, leaves cgroups alone until asked
    (folder / "munge.key").write_bytes(os.urandom(64))
    settings = {"SLURM_CONF": str(folder / "slurm.conf"), "RES_OPTIONS": "timeout:0 attempts:0"}
    environment = {**os.environ, **settings, "GLOO_SOCKET_IFNAME": "wire"}
    files = " ".join(f"--{kind}-file munge.{kind}" for kind in ("key", "pid", "seed"))
    munge = f"munged --foreground --force --socket {folder}/munge.socket {files} & "
    controller = [munge + "until [ -e munge.socket ]; do sleep 0.05; done; slurmctld -D & ", ""]
    nodes = []
    for number, name in enumerate(namespaces):
        start = f"hostname node{number}; mount --bind hosts /etc/hosts; {controller[number]}"
        start += "until [ -e munge.socket ]; do sleep 0.05; done; slurmd -D & wait"
        own = ["ip", "netns", "exec", name, "unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with open(folder / f"node{number}.out", "w") as log:
            nodes.append(
                subprocess.Popen([*own, "bash", "-c", start], cwd=folder, env=environment, stdout=log, stderr=log)
            )

    def run(*command):
        inside = ["ip", "netns", "exec", namespaces[0], *command]
        return subprocess.run(inside, env=environment, capture_output=True, text=True).stdout.strip()

    try:
        until(lambda: run("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield run
    finally:
        for node in nodes:  # the end of a namespace's first process is that of all in it
            [first.kill() for first in psutil.Process(node.pid).children()]
            node.wait()


class Batch:
    def __init__(self, slurm, command, body, tasks=2):
        script(GATE + JOINING + textwrap.dedent(body))
        Path("job.sh").write_text(f"#!/bin/bash\ntrap '' TERM\n(trap - TERM; {command})\necho $? > status\n")
        self.slurm = slurm
        self.id = slurm("sbatch", "--parsable", "--nodes=2", f"--ntasks={tasks}", "--output=log", "job.sh")

    def finish(self):
        until(lambda: not self.slurm("squeue", "--noheader", "--jobs", self.id))
        self.log = Path("log").read_text()
        return int(Path("status").read_text()) if Path("status").exists() else None


def report(task):
    return json.loads(Path(f"{task}.json").read_text())


def test_one_devcheck_for_each_task_proves_a_hang(slurm):
    job = Batch(slurm, EACH_TASK, HANG, tasks=4)
    assert job.finish() == 1, job.log
    (finding,) = report(0)["findings"]
    assert (finding["blamed"], finding["sites"][0]["line"]) == ([1], *marked_lines("train.py"))
    assert all((report(task)["findings"], report(task)["stopped"]) == ([finding], "proof") for task in range(4))


def test_devcheck_around_srun_proves_a_hang_and_spares_a_process_with_a_remote_ranks_pid(slurm):
    # The other node's rank waits until this node has a process of its PID.
    body = f"""
if rank == 1:
    open("pid.next", "w").write(str(os.getpid()))
    os.rename("pid.next", "pid")
gate("bystander")
{HANG}"""
    Path("bystander.py").write_text(BYSTANDER)
    far_pids = "srun --nodes=1 --ntasks=1 --nodelist=node1 sh -c 'echo 20000 > /proc/sys/kernel/ns_last_pid'"
    job = Batch(
        slurm, f"{far_pids}; python bystander.py & {AROUND_SRUN}; status=$?; touch over; wait; exit $status", body
    )
    assert job.finish() == 1 and "bystander None" in job.log, job.log
    assert (report(0)["findings"][0]["code"], report(0)["stopped"]) == ("missing-collective", "proof")


@pytest.mark.parametrize("command", [EACH_TASK, AROUND_SRUN], ids=["each-task", "around-srun"])
@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("time.sleep(2 * rank)\ndist.barrier()\ndist.destroy_process_group()", []),
        ("1 / (1 - rank)\ndist.barrier()", [("rank-crash", [1])]),
        ("if rank == 1:\n    os.kill(os.getpid(), signal.SIGKILL)\ndist.barrier()", [("rank-crash", [1])]),
    ],
    ids=["slow", "raises", "killed"],
)
def test_a_rank_on_the_other_node_is_seen_as_it_is(slurm, command, body, found):
    job = Batch(slurm, command, body)
    assert bool(job.finish()) == bool(found), job.log
    assert [(each["code"], each["blamed"]) for each in report(0)["findings"]] == found, job.log
    assert (report(0)["ranks"], report(0)["gaps"]) == (2, [])


def test_ranks_on_a_node_that_cannot_reach_the_run_folder_are_not_called_clean(slurm):
    private = "mkdir own; mount -t tmpfs none own; devcheck watch --out own --json 0.json -- srun python train.py"
    job = Batch(slurm, f"{private}; status=$?; umount own; exit $status", "dist.destroy_process_group()")
    assert job.finish() == 2 and "srun devcheck watch" in job.log and "no findings" not in job.log, job.log


def saving_job(slurm):
    Path("saves").touch()
    job = Batch(slurm, EACH_TASK, SAVING)
    until(lambda: len(list(Path().glob("ready-*"))) == 2)
    return job


def heard(rank):
    return Path(f"heard-{rank}").read_text().splitlines()


def test_a_warning_signal_reaches_each_rank_once(slurm):
    job = saving_job(slurm)
    slurm("scancel", "--signal=USR1", job.id)
    assert job.finish() == 0, job.log
    assert [[each.split()[0] for each in heard(rank)] for rank in (0, 1)] == [["SIGUSR1"]] * 2


def test_at_the_time_limit_each_rank_may_save_and_nobody_is_blamed(slurm):
    job = saving_job(slurm)
    slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    job.finish()
    assert "DUE TO TIME LIMIT" in job.log
    assert {*heard(0), *heard(1)} == {"SIGTERM Slurm"}, job.log  # which itself sends it once or twice
    assert [(report(task)["stopped"], report(task)["findings"]) for task in (0, 1)] == [("SIGTERM", [])] * 2
