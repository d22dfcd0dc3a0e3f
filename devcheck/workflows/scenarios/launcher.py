"""Runs a scenario's script on ranks from the fork server, under the same supervision as any job."""

import json
import os
import select
import shutil
import signal
import sys
from pathlib import Path

import psutil

from ...checks.outcome import Outcome
from ...errors import DevcheckError
from ...protocol import environment
from ...supervisor.foreground import ENDING, Foreground
from ...supervisor.policy import Limits
from ...supervisor.session import Session
from ...supervisor.tree import WholeTree, agent_environment
from ..overlays import in_front

GRACE_S = 2
STARTING_DEADLINE_S = 600


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


class Launcher:
    def __init__(self, scratch: Path, foreground: Foreground, virtual: bool, overlays: list[Path]) -> None:
        self._scratch, self._foreground, self._virtual = scratch, foreground, virtual
        self._on_old_releases = bool(overlays)
        scratch.mkdir(0o700)
        own_input, self._requests = os.pipe()
        self._answers, own_output = os.pipe()
        settings = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking the driver instead would spoil the forks
        }
        outer = {
            name: value
            for name, value in agent_environment(scratch, int(virtual), in_front(overlays)).items()
            if not _places_a_rank(name)
        }
        if virtual:
            outer.pop("CUDA_VISIBLE_DEVICES", None)  # it is about the real ones
        actions = [
            (os.POSIX_SPAWN_DUP2, own_input, 0),
            (os.POSIX_SPAWN_DUP2, own_output, 1),
            (os.POSIX_SPAWN_OPEN, 2, scratch / "server.log", os.O_WRONLY | os.O_CREAT, 0o600),
        ]
        command = [sys.executable, str(Path(__file__).with_name("fork_server.py"))]
        pid = foreground.spawn(command, {**outer, **settings}, file_actions=actions, setpgroup=0)
        self._server = psutil.Process(pid)
        os.close(own_input)
        os.close(own_output)

    def run(self, script: Path, processes: int, folder: Path, deadline_s: float, gpus: int) -> Outcome:
        """`folder` gets the records, and `rank-N.log` with each rank's output."""
        work = self._scratch / "work"
        for each in (folder, work):
            each.mkdir(0o700)
        limits = Limits(deadline_s, GRACE_S, virtual_gpus=gpus if self._virtual else None)
        session = Session(folder, limits, tree=WholeTree(), script_folder=str(script.parent))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:gpus]
        chosen = {environment.VIRTUAL_GPUS: str(gpus)} if self._virtual else {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
        shared = {**chosen, environment.RECORDS: str(session.records), "DEVCHECK_STORE": str(work / ".store")}
        ranks = [
            {"environment": {**shared, **_place(rank, processes)}, "log": str(folder / f"rank-{rank}.log")}
            for rank in range(processes)
        ]
        request = {"script": str(script), "folder": str(work), "ranks": ranks, "torch_only": self._on_old_releases}
        try:
            session.adopt(*self._ask(request))
            outcome = self._foreground.follow(session)
        finally:
            session.tree.kill_all()
            shutil.rmtree(work, ignore_errors=True)
        if outcome.is_interrupted:
            raise Interrupted(signal.Signals[outcome.stopped])
        return outcome

    def _ask(self, request: dict[str, object]) -> list[int]:
        os.write(self._requests, json.dumps(request).encode() + b"\n")
        answer = b""
        for _ in range(STARTING_DEADLINE_S * 10):
            if (received := self._foreground.wait(0)) and received.number in ENDING:
                raise Interrupted(received.number)
            if select.select([self._answers], [], [], 0.1)[0]:
                answer += (more := os.read(self._answers, 4096))
                if answer.endswith(b"]\n"):
                    return json.loads(answer)
                if not more or answer.endswith(b"\n"):
                    break
        last_words = (self._scratch / "server.log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise DevcheckError(f"could not start the scenario's ranks: {last_words or 'the fork server does not answer'}")

    def close(self) -> None:
        if self._server.is_running():
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
        os.close(self._requests)
        os.close(self._answers)
        shutil.rmtree(self._scratch, ignore_errors=True)


def _places_a_rank(name: str) -> bool:
    """A scenario inside someone's cluster job is not a part of that job."""
    return name in ("RANK", "LOCAL_RANK", "NODE_RANK") or name.startswith(("SLURM_", "TORCHELASTIC_"))


def _place(rank: int, size: int) -> dict[str, str]:
    places = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "TORCHELASTIC_RUN_ID": "scenario"}
    return {name: str(value) for name, value in {**places, **meeting}.items()}
