"""From the moment a hang is provable until the devcheck of every node has exited."""

import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

from measuring import PROGRAMS, output
from verdict import show_delay, since_hang

NODES = 2


def delay() -> float:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", spare.getsockname()[1]]
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(NODES) as pool:
        command = ["devcheck", "watch", "--out", shared, "--", "torchrun", "--nnodes", NODES, "--nproc-per-node", 2]
        printed = pool.map(
            lambda node: output(*command, *meeting, "--node-rank", node, PROGRAMS / "hang.py", expect=1), range(NODES)
        )
        return since_hang(" ".join(printed))


def main() -> None:
    show_delay(f"{NODES} nodes of 2 ranks", delay)
