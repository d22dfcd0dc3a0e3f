"""`@pytest.mark.ranks(N)`: the test's body runs in N forks of pytest's process, which hold its fixtures already."""

import contextlib
import gc
import inspect
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch
import torch._dynamo  # the first optimizer of each rank would import it
import torch.distributed as dist

from ...protocol import environment
from . import own_agent

MOST_RANKS = 64
ENDING_S = 1  # for the other ranks, once one has failed
_FOLDER = "DEVCHECK_RANKS_FOLDER"


def run(item: pytest.Function, marker: pytest.Mark) -> None:
    count = [*marker.args, *marker.kwargs.values()]
    if len(count) != 1 or type(count[0]) is not int or not 1 <= count[0] <= MOST_RANKS:
        pytest.fail(f"`ranks` takes one number from 1 to {MOST_RANKS}, as in `ranks(2)`", pytrace=False)
    if inspect.iscoroutinefunction(item.obj) or inspect.isgeneratorfunction(item.obj):
        pytest.fail("`ranks` takes a plain function", pytrace=False)
    if _FOLDER in os.environ:  # see `_run_pytest_again`
        _run_rank(item, int(os.environ["RANK"]), count[0], os.environ[_FOLDER])
        return
    if 0 < torch.cuda.device_count() < count[0]:
        pytest.skip(f"it needs {count[0]} GPUs, and there are {torch.cuda.device_count()}")
    if dist.is_initialized():
        pytest.fail("pytest's own process is in a process group: destroy that before this test", pytrace=False)
    with tempfile.TemporaryDirectory() as folder:
        statuses = _run_all(item, count[0], folder)
        endings = sorted(json.loads(each.read_text()) for each in Path(folder).glob("*.json"))
    for _, kind, text in endings[:1]:  # the later ones may be its fallout
        getattr(pytest, kind)(text, **({"pytrace": False} if kind == "fail" else {}))
    for rank, status in statuses.items():
        if status:
            pytest.fail(f"rank {rank} ended with status {status}", pytrace=False)


def _run_all(item: pytest.Function, count: int, folder: str) -> dict[int, int | None]:
    """The exit status of the ranks that have ended by themselves, the first first."""
    has_real_context = torch.cuda.is_initialized() and not os.environ.get(environment.VIRTUAL_GPUS)
    target = _run_pytest_again if has_real_context else _run_forked
    context = multiprocessing.get_context("fork")
    statuses: dict[int, int | None] = {}
    living = {rank: context.Process(target=target, args=(item, rank, count, folder)) for rank in range(count)}
    own_agent.prepare_for_ranks()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # on forking a process that has threads
            for process in living.values():
                process.start()
        while living:
            patience_s = ENDING_S if any(statuses.values()) else None
            if not (ready := multiprocessing.connection.wait([each.sentinel for each in living.values()], patience_s)):
                break
            for rank in [rank for rank, process in living.items() if process.sentinel in ready]:
                living[rank].join()
                statuses[rank] = living.pop(rank).exitcode
    finally:
        for process in filter(lambda each: each.pid, living.values()):
            process.kill()
            process.join()
    return statuses


def _place(rank: int, count: int) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}


def _run_pytest_again(item: pytest.Function, rank: int, count: int, folder: str) -> None:
    """A real CUDA context does not survive a fork, so each rank sets the test up anew."""
    started = item.config.invocation_params
    os.chdir(started.dir)
    variables = {**os.environ, **_place(rank, count), _FOLDER: folder, environment.RUNNER: "1"}
    os.execve(sys.executable, [sys.executable, "-m", "pytest", *started.args], variables)


def _run_forked(item: pytest.Function, rank: int, count: int, folder: str) -> None:
    gc.freeze()  # a collection would copy every page of the heap
    os.environ.update(_place(rank, count))
    own_agent.forget_virtual_contexts()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    _run_rank(item, rank, count, folder)


def _run_rank(item: Any, rank: int, count: int, folder: str) -> None:
    try:
        if has_gpus := torch.cuda.device_count() > 0:
            torch.cuda.set_device(rank)
        store = dist.FileStore(os.path.join(folder, "store"), count)
        dist.init_process_group("nccl" if has_gpus else "gloo", store=store, rank=rank, world_size=count)
        dist.barrier(device_ids=[rank] if has_gpus else None)  # or a quick rank may leave before all have connected
        item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    except BaseException as error:
        kinds: dict[type, str] = {pytest.skip.Exception: "skip", pytest.xfail.Exception: "xfail"}
        kind, when = kinds.get(type(error), "fail"), time.monotonic()
        own_agent.record_failure(error)
        text = _described(item, rank) if kind == "fail" else str(error)
        draft = Path(folder, str(rank))
        draft.write_text(json.dumps([when, kind, text]))
        draft.rename(draft.with_suffix(".json"))
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(1)
    if has_gpus and dist.is_initialized():  # its kernels must end first; gloo would only take 20 ms
        dist.destroy_process_group()


def _described(item: pytest.Function, rank: int) -> str:
    caught = pytest.ExceptionInfo.from_current()
    return f"rank {rank}: {caught.exconly().splitlines()[0]}\n\n{item.repr_failure(caught)}"
