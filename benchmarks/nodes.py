"""From the moment a hang is provable until the devcheck of every node has exited."""

import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from measuring import PROGRAMS, output, show, spread

NODES = 2


def delay() -> float:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", spare.getsockname()[1]]
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(NODES) as pool:
        command = ["devcheck", "watch", "--out", shared, "--", "torchrun", "--nnodes", NODES, "--nproc-per-node", 2]
        printed = list(
            pool.map(
                lambda node: output(*command, *meeting, "--node-rank", node, PROGRAMS / "hang.py", expect=1),
                range(NODES),
            )
        )
        return time.time() - max(map(float, " ".join(printed).split()))


def main() -> None:
    show(
        f"hang to exit, {NODES} nodes of 2 ranks", spread([delay() for _ in range(5)], " s"), "gloo's timeout: 1,800 s"
    )
