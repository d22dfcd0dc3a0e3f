"""Imports torch and the scripts' libraries once, then forks each scenario's ranks, as torchrun would start them.

It runs as a script under the agent, reads one JSON request a line and answers with the ranks' PIDs.
"""

import ast
import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import runpy
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
# Importing these has no effect that differs by rank.
PRELOADED = ("torch", "numpy", "torchmetrics", "pytorch_lightning", "lightning", "transformers", "devcheck.reference")


def die_with_ranks(*_: object) -> None:
    os.killpg(0, signal.SIGKILL)


def preload(script: str, torch_only: bool) -> None:
    """An old release can be imported only after the script has prepared for it."""
    with contextlib.suppress(Exception):  # the rank meets the same error, and it is reported there
        import torch._dynamo  # noqa: F401  # the first optimizer of each rank would import it

        for node in [] if torch_only else ast.parse(Path(script).read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
                if any(module == name or module.startswith(f"{name}.") for name in PRELOADED):
                    exec(ast.unparse(node), {})
    gc.freeze()  # a collection in a rank would copy every page of the heap


def meet_in_file(*_: object, **__: object) -> Iterator[tuple[Any, int, int]]:
    """torch's TCP store listens on every interface, and its port can be taken meanwhile."""
    import torch.distributed

    size = int(os.environ["WORLD_SIZE"])
    yield torch.distributed.FileStore(os.environ["DEVCHECK_STORE"], size), int(os.environ["RANK"]), size


def keep_group_until_exit() -> None:
    """Freeing a gloo group can deadlock with its own thread on torch 2.6, and a forked rank exits without freeing."""
    distributed = sys.modules["torch.distributed"]
    destroy, kept = distributed.destroy_process_group, []

    def destroy_process_group(group: Any = None) -> None:
        kept.append(group or distributed.group.WORLD)
        destroy(group)

    vars(distributed).update(destroy_process_group=destroy_process_group)


def run_rank(script: str, log: str) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = meet_in_file
    keep_group_until_exit()
    sys.modules["torch"].seed()
    sys.argv = [script]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")


def start_ranks(request: dict[str, Any], answers: int) -> None:
    """In a process that exits at once, which makes the ranks children of devcheck itself."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(request["folder"])
    pids = []
    for rank in request["ranks"]:
        os.environ.update(rank["environment"])
        process = multiprocessing.get_context("fork").Process(target=run_rank, args=(request["script"], rank["log"]))
        process.start()
        pids.append(process.pid)
        # Or the next start would reap a rank that has ended already, and devcheck would wait for it for ever.
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    os.write(answers, json.dumps(pids).encode())


def serve() -> None:
    signal.signal(signal.SIGTERM, die_with_ranks)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    del sys.path[0]  # this folder's modules must not hide the user's
    answers = os.dup(1)
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        preload(request["script"], request["torch_only"])
        if (starter := os.fork()) == 0:
            try:
                start_ranks(request, answers)
            finally:
                os._exit(0)
        os.waitpid(starter, 0)
        os.write(answers, b"\n")
    die_with_ranks()


if __name__ == "__main__":
    serve()
