"""Two nodes under the real torchrun, each in a network namespace of the test's own."""

import json
import os
import re
import shutil
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from support import ADDRESSES, GATE, Finished, Running, devcheck, marked_lines, open_gate, script

pytestmark = pytest.mark.slow

HANG = """
    if rank == 3:
        dist.all_reduce(torch.ones(1))  # <-
    dist.barrier()
"""


@pytest.fixture
def start(namespaces, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    monkeypatch.setenv("RES_OPTIONS", "timeout:0 attempts:0")  # there is no name server to ask

    def start_nodes(body, outs=("shared", "shared"), options=()):
        script(
            f"{GATE}dist.init_process_group('gloo')\nrank = dist.get_rank()\ndist.barrier()\n{textwrap.dedent(body)}"
        )
        launcher = ["torchrun", "--nnodes", "2", "--nproc-per-node", "2", "--master-addr", ADDRESSES[0]]
        return [
            Running(
                *("watch", "--out", out, "--json", f"{node}.json", *options, "--"),
                *(*launcher, "--node-rank", str(node), "train.py"),
                inside=["ip", "netns", "exec", namespaces[node]],
            )
            for node, out in enumerate(outs)
        ]

    return start_nodes


def findings(node):
    return json.loads(Path(f"{node}.json").read_text())["findings"]


def test_every_node_reaches_the_same_verdict_and_an_earlier_job_is_not_mixed_in(start):
    assert [node.finish().status for node in start(HANG)] == [1, 1]
    assert findings(0) == findings(1) and findings(0)[0]["code"] == "missing-collective"
    assert (findings(0)[0]["sites"][0]["ranks"], findings(0)[0]["sites"][0]["line"]) == ([3], *marked_lines("train.py"))
    healthy = [node.finish() for node in start("dist.barrier()\ndist.destroy_process_group()")]
    assert [done.status for done in healthy] == [0, 0] and "no findings; checked 4 ranks" in healthy[0].stderr


def test_a_crash_on_one_node_is_the_cause_on_both(start):
    assert [node.finish().status for node in start("1 / (2 - rank)\ndist.barrier()")] == [1, 1]
    for node in (0, 1):
        assert [each["summary"] for each in findings(node)] == ["rank 2 raised ZeroDivisionError: division by zero"]


def test_a_node_that_vanishes_is_named(start):
    nodes = start("print('ready', flush=True)\nif rank == 3:\n    gate('never')\ndist.barrier()")
    nodes[1].until("ready", 2)
    while len(list(Path("shared").glob("*/node.json"))) < 2 or not all(
        path.read_text().count('"waits":[{') for path in Path("shared").glob("*/node.json")
    ):
        assert nodes[0].process.poll() is None
    victims = [psutil.Process(nodes[1].process.pid), *psutil.Process(nodes[1].process.pid).children(recursive=True)]
    [each.suspend() for each in victims], [each.kill() for each in victims]
    assert [node.finish().status for node in nodes] == [1, -9]
    assert [each["summary"] for each in findings(0)] == ["the node of ranks 2-3 has vanished"]


def test_without_a_shared_folder_nothing_is_claimed_until_the_folders_are_merged(start):
    nodes = start("if rank == 2:\n    dist.recv(torch.ones(1), 0)  # <-\ndist.barrier()", "ab", ["--stall-after", "1"])
    [node.until("note[stall]") for node in nodes]
    [node.process.terminate() for node in nodes]
    assert "sees only ranks 0-1 of 4" in [node.finish() for node in nodes][0].stderr
    assert {each["code"] for node in (0, 1) for each in findings(node)} == {"stall"}
    assert devcheck("report", "a", "b", "-o", "result.json").status == 0
    assert Finished(0, "", "").codes == ["deadlock"]


def test_one_devcheck_for_each_task_as_under_srun():
    for done in [task.finish() for task in start_tasks(2, "dist.recv(torch.ones(1), 1 - rank)")]:
        assert done.status == 1 and "error[deadlock]: ranks 0-1 each wait in `recv()`" in done.stderr


def test_a_restart_that_only_one_node_counts_is_one_job_and_both_nodes_go_on_seeing_it(namespaces, monkeypatch):
    """The node whose rank sleeps restarts for the other's sake, which its torchrun does not count."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    monkeypatch.setenv("RES_OPTIONS", "timeout:0 attempts:0")
    script("""
        again = os.path.exists("failed")
        store = dist.FileStore(f"store-{again}", 2)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        if not again:
            if dist.get_rank() == 1:
                open("failed", "w").close()
                raise ValueError("once")
            time.sleep(600)
        print("restarts", os.environ["TORCHELASTIC_RESTART_COUNT"], flush=True)
        if sys.argv[1] == "hang" and dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.destroy_process_group()
    """)
    for port, (ending, status, codes) in enumerate([("end", 0, []), ("hang", 1, ["missing-collective"])], 29400):
        launcher = ["torchrun", "--nnodes", "2", "--max-restarts", "1", "--rdzv-backend", "c10d"]
        launcher += ["--rdzv-endpoint", f"{ADDRESSES[0]}:{port}"]
        nodes = [
            Running(
                *("watch", "--out", "shared", "--json", f"{node}.json", "--grace", "5", "--", *launcher),
                *("--local-addr", ADDRESSES[node], "--rdzv-conf", f"is_host={node == 0}", "train.py", ending),
                inside=["ip", "netns", "exec", namespaces[node]],
            )
            for node in (0, 1)
        ]
        if codes:  # one launcher has a restart left, so the job is not stopped
            [node.until("because its launcher may restart it") for node in nodes]
            [node.process.terminate() for node in nodes]
        done = [node.finish() for node in nodes]
        assert [[each["code"] for each in findings(node)] for node in (0, 1)] == [codes] * 2, done[0].stderr
        assert sorted(re.search(r"restarts (\d)", each.stdout)[1] for each in done) == ["0", "1"]
        assert codes or all(each.status == status and "no findings; checked 2 ranks" in each.stderr for each in done)
        [Path(name).unlink(missing_ok=True) for name in ("failed", "store-False", "store-True")]


def start_tasks(count, body, inside=(), first_leads=False):
    """One devcheck for each rank, as under srun. Whichever comes before rank 0 leads until then."""
    script(f"""{GATE}
rank = int(os.environ["SLURM_PROCID"])
if rank and {first_leads}:
    gate("led")
dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size={count})
dist.barrier()
{textwrap.dedent(body)}""")
    return [
        Running(
            *("watch", "--out", "shared", "--json", f"{rank}.json", "--", "python", "train.py"),
            env={**os.environ, "SLURM_PROCID": str(rank)},
            inside=[word.format(rank=rank) for word in inside],
        )
        for rank in range(count)
    ]


def test_another_node_leads_once_the_first_has_left():
    tasks = start_tasks(
        3,
        """
        pair = dist.new_group([1, 2])
        dist.barrier()
        if rank > 0:
            gate("first-has-left")
            dist.recv(torch.ones(1), 3 - rank, pair)
        """,
    )
    assert tasks[0].finish().status == 0
    open_gate("first-has-left")
    assert [task.finish().status for task in tasks[1:]] == [1, 1]
    assert findings(1) == findings(2) and [each["code"] for each in findings(1)] == ["deadlock"]


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_a_healthy_job_is_gentle_on_the_shared_folder():
    tracing = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=%file", "--output=calls-{rank}"]
    body = """
        for step in range(30):
            time.sleep(0.2 * (step % 4 == rank))
            dist.barrier()
        dist.destroy_process_group()
    """
    tasks = start_tasks(4, body, tracing, first_leads=True)
    while not list(Path().glob("shared/.nodes/*")) and tasks[0].process.poll() is None:
        time.sleep(0.01)
    open_gate("led")
    assert [task.finish().status for task in tasks] == [0] * 4
    for rank in range(4):
        calls = [line for line in Path(f"calls-{rank}").read_text().splitlines() if "shared/" in line]
        assert not [line for line in calls if "ENOENT" in line]
        assert not [line for line in calls if "rename" in line and "/records/" in line]
        read = {match[1] for line in calls if (match := re.search(r"shared/([^/]+)/records/.*jsonl", line))}
        assert len(read) == (4 if rank == 0 else 1)
