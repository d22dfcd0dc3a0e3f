"""Standstills that the program undoes by itself, and ones that no thread of the usual libraries can undo."""

import textwrap

import pytest
from programs import Program, check, run_table

# Rank 1 waits on `side` for something that rank 0 does only after a pause, while its main thread waits in the barrier.
LATE = """
side = dist.new_group()
def answer():
    time.sleep(1.2)
    dist.barrier(side)
if rank == 1:
    dist.barrier(side)
else:
{}
dist.barrier()
"""
INSTALLED = """
os.makedirs("site-packages", exist_ok=True)
with open(f"site-packages/tool{{rank}}.py", "w") as file:
    file.write({!r})
sys.path.append(os.path.abspath("site-packages"))
tool = __import__(f"tool{{rank}}")
"""
HANG = """
dist.barrier()
if rank == 0:
    dist.all_reduce(torch.ones(1), group=side)  # <-
dist.barrier()
"""


def late(body, before=""):
    return Program(textwrap.dedent(before) + LATE.format(textwrap.indent(textwrap.dedent(body), "    ")))


def probing(body, group="timeout=timedelta(seconds=2)", before=""):
    start = f"{textwrap.dedent(before)}\nside = dist.new_group({group})\nif rank == 0:\n"
    return Program(start + textwrap.indent(textwrap.dedent(body), "    ") + "\ndist.barrier()")


def hanging(body):
    return Program("side = dist.new_group()\n" + textwrap.dedent(body) + HANG, "missing-collective", hangs=True)


PROGRAMS = {
    "installed-thread": late(
        "threading.Thread(target=tool.later, args=(dist.barrier, side)).start()",
        INSTALLED.format("import time\ndef later(call, group):\n    time.sleep(1.2)\n    call(group)"),
    ),
    "event-loop-timer": late(
        """
        import asyncio
        loop = asyncio.new_event_loop()
        loop.call_later(1.2, dist.barrier, side)
        threading.Thread(target=loop.run_forever, daemon=True).start()
        """
    ),
    "bare-thread": late("import _thread\n_thread.start_new_thread(answer, ())"),
    "pool-task-without-frames": late(
        """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(time.sleep, 1.2), pool.submit(dist.barrier, side)
        """
    ),
    "callback-of-a-pool": late(
        """
        from multiprocessing.pool import ThreadPool
        pool = ThreadPool(1)
        pool.apply_async(time.sleep, (1.2,), callback=lambda _: dist.barrier(side))
        """
    ),
    "http-server": Program(
        """
        import http.server, subprocess
        side = dist.new_group()
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                dist.barrier(side)
        if rank == 0:
            server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            request = f"sleep 1.2; printf 'GET / HTTP/1.0\\\\n\\\\n' >/dev/tcp/127.0.0.1/{server.server_port}"
            subprocess.Popen(["bash", "-c", request])
        else:
            dist.barrier(side)
        dist.barrier()
        """
    ),
    "rpc-server-that-is-asked-later": Program(
        """
        from torch.distributed import rpc
        import builtins
        side, both = dist.new_group([0, 1]), dist.new_group([0, 1])
        builtins.side = side
        options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)
        if rank == 2:
            time.sleep(1.2)
            rpc.rpc_sync("worker0", exec, ("import torch; torch.distributed.barrier(side)", {}))
        else:
            rank == 0 or dist.barrier(side)
            dist.barrier(both)
        rpc.shutdown()
        """,
        ranks=3,
    ),
    "callback-of-a-future": Program(
        """
        side, both, slow = dist.new_group([0, 1]), dist.new_group([0, 1]), dist.new_group([0, 2])
        if rank == 2:
            time.sleep(1.2)
            dist.barrier(slow)
        elif rank == 0:
            dist.barrier(slow, async_op=True).get_future().then(lambda _: dist.barrier(side))
            dist.barrier(both)
        else:
            dist.barrier(side)
            dist.barrier(both)
        dist.barrier()
        """,
        ranks=3,
    ),
    "timeout-caught-by-a-library": probing(
        "tool.attempt(dist.barrier, side)",
        before=INSTALLED.format(
            "def attempt(call, group):\n    try:\n        call(group)\n    except Exception:\n        pass"
        ),
    ),
    "timeout-caught-by-an-exit-method": probing(
        """
        class Quietly:
            __enter__ = __exit__ = lambda *_: True
        with Quietly():
            dist.barrier(side)
        """
    ),
    "timeout-set-on-the-backend": probing(
        """
        side._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=2))
        kinds = RuntimeError
        try:
            dist.all_reduce(torch.ones(1), group=side)
        except kinds:
            pass
        """,
        group="",
    ),
    "timeout-of-one-wait": probing(
        """
        from contextlib import suppress as ignoring
        work = dist.irecv(torch.ones(1), 1, group=side)
        with ignoring(RuntimeError):
            work.wait(timedelta(seconds=2))
        """,
        group="",
    ),
    "peer-leaves-after-a-long-wait-and-that-is-caught": Program(
        """
        kinds = RuntimeError
        if rank == 1:
            time.sleep(0.5)
            if os.fork() == 0:  # it keeps the connection open for a while
                time.sleep(1)
            os._exit(0)
        try:
            dist.barrier()
        except kinds:
            pass
        """
    ),
    "progress-bars": hanging(
        """
        import rich.progress, tqdm
        bar, progress = tqdm.tqdm(total=2), rich.progress.Progress()
        progress.start()
        """
    ),
    "data-loader": hanging("batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))\nnext(batches)"),
    "idle-pools": hanging(
        """
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool
        pools = [ThreadPoolExecutor(1), ProcessPoolExecutor(1), ThreadPool(1)]
        [list(pool.map(abs, [1])) for pool in pools]
        """
    ),
    "logging-and-remote-files": hanging(
        """
        import fsspec.asyn, logging.handlers, queue
        fsspec.asyn.get_loop(), logging.handlers.QueueListener(queue.Queue()).start()
        """
    ),
    "a-timeout-that-is-not-short": hanging("side = dist.new_group(timeout=timedelta(hours=2))"),
    "a-callback-on-the-stuck-operation": Program(
        """
        side = dist.new_group()
        if rank == 0:
            dist.all_reduce(torch.ones(1), group=side, async_op=True).get_future().then(print).wait()  # <-
        dist.barrier()
        """,
        "missing-collective",
        hangs=True,
    ),
    "a-short-timeout-of-nccls-raises-nothing": Program(
        """
        side = dist.new_group(timeout=timedelta(seconds=50))
        dist.barrier(side)
        if rank == 0:
            dist.all_reduce(torch.ones(1).cuda(), group=side)  # <-
        dist.barrier()
        """,
        "missing-collective",
        backend="nccl",
        gpus=True,
        hangs=True,
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_job_is_stopped_only_if_nothing_can_undo_its_wait(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
