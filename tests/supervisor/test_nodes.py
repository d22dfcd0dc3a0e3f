"""Two nodes under the real torchrun, each in a network namespace of the test's own."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest
from support import GATE, Finished, Running, devcheck, marked_lines, script

HANG = """
    if rank == 3:
        dist.all_reduce(torch.ones(1))  # <-
    dist.barrier()
"""
ADDRESSES = ("198.18.0.1", "198.18.0.2")  # set aside for test networks; these exist only inside the namespaces


@pytest.fixture(scope="module")
def namespaces():
    names = [f"devcheck-{os.getpid()}-{node}" for node in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces need iproute2 and root")
    steps = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [
            f"-n {name} {step}" for step in (f"addr add {address}/30 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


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
    assert [done.status for done in healthy] == [0, 0] and "no findings (4 ranks" in healthy[0].stderr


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
    script("""
        rank = int(os.environ["SLURM_PROCID"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.recv(torch.ones(1), 1 - rank)
    """)
    command = ["watch", "--out", "shared", "--", "python", "train.py"]
    tasks = [Running(*command, env={**os.environ, "SLURM_PROCID": str(rank)}) for rank in (0, 1)]
    for done in [task.finish() for task in tasks]:
        assert done.status == 1 and "error[deadlock]: ranks 0-1 each wait in `recv()`" in done.stderr
