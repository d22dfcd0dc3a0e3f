"""Runs devcheck as a user would."""

import contextlib
import json
import subprocess
import textwrap
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

DEADLINE_S = 120
MARK = "# <-"
ADDRESSES = ("198.18.0.1", "198.18.0.2")  # set aside for test networks; these exist only inside the namespaces

PRELUDE = """\
import os, signal, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
"""
FORKING = """
if __name__ == "__main__":
    import multiprocessing
    store = os.path.abspath(f"store-{{os.getpid()}}")
    def main(rank):
        dist.init_process_group({backend!r}, init_method=f"file://{{store}}", rank=rank, world_size={ranks})
        dist.barrier()  # or a quick rank may leave before the others have connected
        work(rank)
    workers = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range({ranks})]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    sys.exit(max(abs(worker.exitcode) for worker in workers))
"""


def torchrun(ranks=2, *options):
    return ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks), *options]


def script(text, name="train.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(PRELUDE + textwrap.dedent(text))
    return name


def forking_script(body, ranks=2, backend="gloo", name="train.py"):
    """`body` runs on each rank. Forking pays for one `import torch`, however many ranks there are."""
    work = "def work(rank):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    return script(work + FORKING.format(ranks=ranks, backend=backend), name)


def marked_lines(file):
    return [number for number, line in enumerate(Path(file).read_text().splitlines(), 1) if MARK in line]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def document(self):
        return json.loads(Path("result.json").read_text())

    @property
    def findings(self):
        return self.document["findings"]

    @property
    def codes(self):
        return [finding["code"] for finding in self.findings]

    def assert_blames(self, code, file="train.py"):
        assert self.codes[:1] == [code], self.stderr
        site = self.findings[0]["sites"][0]
        assert site["file"] == file and site["line"] in marked_lines(file), self.stderr

    def assert_clean(self):
        assert (self.status, self.codes) == (0, []), self.stderr


def devcheck(*arguments, **options):
    options = {"timeout": DEADLINE_S, **({} if "input" in options else {"stdin": subprocess.DEVNULL}), **options}
    done = subprocess.run(["devcheck", *map(str, arguments)], capture_output=True, text=True, **options)
    return Finished(done.returncode, done.stdout, done.stderr)


def watch(*command, options=(), **process_options):
    return devcheck("watch", "--json", "result.json", *options, "--", *command, **process_options)


class Running:
    """A devcheck that the test talks to. Its job's output and its own come in one stream."""

    def __init__(self, *arguments, inside=(), **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(
            [*inside, "devcheck", *arguments], text=True, start_new_session=True, **pipes, **options
        )
        self.output = ""
        self.deadline = threading.Timer(DEADLINE_S, self.kill_all)  # which ends any wait for a line
        self.deadline.daemon = True
        self.deadline.start()

    def kill_all(self):
        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                process.kill()

    @classmethod
    def watch(cls, *command, options=()):
        return cls("watch", "--json", "result.json", *options, "--", *command)

    def until(self, text, times=1):
        while self.output.count(text) < times:
            line = self.process.stdout.readline()
            assert line, f"it ended without {text!r}:\n{self.output}"
            self.output += line
        return self.output.splitlines()[-1]

    def finish(self):
        self.process.stdin.close()
        self.output += self.process.stdout.read()
        self.process.stdout.close()
        self.deadline.cancel()
        return Finished(self.process.wait(DEADLINE_S), self.output, self.output)


# A rank waits at `gate(name)` until the test calls `open_gate(name)`.
GATE = """
def gate(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def open_gate(name):
    Path(name).touch()


needs_gpu = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no NVIDIA GPU")
