import os
import socket
import sys
import venv
from pathlib import Path

import pytest
from support import forking_script, script, torchrun, watch

pytestmark = pytest.mark.slow

HANG = """
def main(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank))
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))  # <-
    dist.barrier()
"""
FABRIC = """
from lightning.fabric import Fabric
fabric = Fabric({})
if not os.environ.get("LT_CLI_USED"):
    fabric.launch()
if fabric.global_rank == 0:
    fabric.all_reduce(torch.ones(1))  # <-
fabric.barrier()
"""


@pytest.fixture
def meeting(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    return port


@pytest.mark.parametrize(
    ("start", "command"),
    [
        ("main()", [*torchrun(), "train.py"]),
        ("main()", ["python", "-m", "torch.distributed.run", *torchrun()[1:], "-m", "train"]),
        ("main()", ["sh", "-c", "RANK=0 python train.py & RANK=1 python -m train; wait"]),
        ("main()", ["sh", "-c", "RANK=0 python train.py & RANK=1 python train.py &"]),
        ("torch.multiprocessing.spawn(main, nprocs=2)", ["python", "train.py"]),
        ("torch.multiprocessing.start_processes(main, nprocs=2, start_method='forkserver')", ["python", "train.py"]),
        ("list(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context='forkserver')); main()",
         [*torchrun(), "train.py"]),
        ("main(int(os.fork() == 0))", ["python", "train.py"]),
    ],
)  # fmt: skip
def test_a_hang_is_proved_under_every_launcher(meeting, start, command):
    script(f"{HANG}if __name__ == '__main__':\n    {start}\n")
    done = watch(*command)
    done.assert_blames("missing-collective")
    goes_on = "multiprocessing.s" in start or command[-1].endswith("wait")  # a parent sees its ranks fail, and ends
    assert (done.status, done.document["stopped"]) == (1, "" if goes_on else "proof")


def test_a_hang_is_proved_under_accelerate(meeting, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE")
    options = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", meeting]
    watch("accelerate", "launch", *options, script(HANG + "main()")).assert_blames("missing-collective")


@pytest.mark.parametrize("launcher", ["python", "fabric"])
def test_a_hang_is_proved_under_fabric(meeting, monkeypatch, launcher):
    monkeypatch.delenv("WORLD_SIZE")
    script(FABRIC.format("accelerator='cpu', devices=2" if launcher == "python" else ""))
    fabric = ["fabric", "run", "--accelerator", "cpu", "--devices", "2", "--main-port", meeting]
    watch(*(fabric if launcher == "fabric" else ["python"]), "train.py").assert_blames("missing-collective")


@pytest.mark.parametrize(
    ("start", "command"),
    [
        ("main(int(os.environ['RANK']))", torchrun()),
        ("torch.multiprocessing.spawn(main, nprocs=2)", ["python"]),
        ("ranks = [torch.multiprocessing.Process(target=main, args=(rank,)) for rank in (0, 1)]; "
         "[each.start() for each in ranks]; [each.join() for each in ranks]", ["python"]),
    ],
)  # fmt: skip
def test_a_rank_that_never_joins_is_named(meeting, start, command):
    script(f"""
        def main(rank):
            if rank == 0:
                dist.init_process_group("gloo", rank=rank)  # <-
        if __name__ == "__main__":
            {start}
    """)
    done = watch(*command, "train.py")
    done.assert_blames("missing-collective")
    assert "rank 0 calls `init_process_group()`, and rank 1 never does" in done.stderr


def test_a_rank_that_raises_before_it_imports_torch_is_the_crash():
    Path("train.py").write_text("import os\n1 / (1 - int(os.environ['RANK']))  # <-\nimport torch\n"
                                "torch.distributed.init_process_group('gloo')\n")  # fmt: skip
    watch(*torchrun(), "train.py").assert_blames("rank-crash")


def test_an_earlier_program_of_a_rank_is_not_taken_for_the_rank():
    script("dist.init_process_group('gloo')\ndist.barrier()\ndist.destroy_process_group()")
    steps = '[ "$RANK" = 1 ] && python -c "import torch" && sleep 3; python train.py'
    watch(*torchrun(2, "--no-python"), "sh", "-c", steps).assert_clean()


def test_jobs_that_follow_each_other_on_one_port_stay_apart(meeting):
    script(
        "dist.init_process_group('gloo')\ndist.all_reduce(torch.ones(int(sys.argv[1])))\ndist.destroy_process_group()"
    )
    done = watch("sh", "-c", "for n in 1 2; do RANK=0 python train.py $n & RANK=1 python train.py $n; wait; done")
    done.assert_clean()
    assert done.document["collectives"] == 2


def test_a_crash_counts_although_the_parent_exits_with_zero():
    forking_script("1 / rank  # <-")
    done = watch("sh", "-c", "python train.py; true")
    done.assert_blames("rank-crash")
    assert (done.status, done.document["status"]) == (1, 0)


def test_the_command_may_live_in_an_environment_without_devcheck():
    venv.create("other env")
    (packages,) = Path("other env/lib").glob("*/site-packages")
    needed = ("torch", "torchgen", "typing_extensions.py", "sympy", "mpmath")
    for name in needed:
        (packages / name).symlink_to(Path(pytest.__file__).parents[1] / name)
    for pattern in ("nvidia*", "torch-*.dist-info"):  # torch finds its backends by their entry points
        for folder in Path(pytest.__file__).parents[1].glob(pattern):
            (packages / folder.name).symlink_to(folder)
    forking_script("""
        import importlib.util
        assert not any(map(importlib.util.find_spec, ["devcheck", "psutil", "rich", "msgspec"]))
        dist.recv(torch.ones(1), 1 - rank)  # <-
    """)
    watch("other env/bin/python", "train.py").assert_blames("deadlock")


def test_the_users_sitecustomize_still_runs_and_the_path_is_theirs():
    Path("custom").mkdir()
    Path("custom/sitecustomize.py").write_text("mark = 'theirs'")
    program = "import sys, sitecustomize; print(sitecustomize.mark, [p for p in sys.path if 'boot' in p])"
    assert watch(sys.executable, "-c", program, env={**os.environ, "PYTHONPATH": "custom"}).stdout == "theirs []\n"


@pytest.mark.parametrize(
    ("command", "says"),
    [
        (["true"], "saw no torch process"),
        (["python", "-I", "train.py"], "could not observe"),
        ([*torchrun(2, "--no-python"), "python", "-I", "train.py"], "could not observe"),
        ([*torchrun(2, "--no-python"), "true"], "saw no torch process"),
        ([*torchrun(2, "--no-python"), "sh", "-c", 'python $([ "$RANK" = 1 ] && echo -I) train.py'], "observe rank 1"),
    ],
)
def test_a_job_that_was_not_seen_is_not_called_clean(command, says):
    script("if 'RANK' in os.environ:\n    dist.init_process_group('gloo')\n    dist.destroy_process_group()\n")
    done = watch(*command)
    assert (done.status, done.codes) == (2, [])
    assert says in done.stderr and "no findings" not in done.stderr


def test_a_process_past_the_end_of_its_python_is_not_taken_for_an_unobserved_one():
    script("""
        import ctypes
        libc = ctypes.CDLL(None)
        if os.fork():
            os.wait()
        else:
            getattr(libc, "__cxa_atexit")(libc.sleep, 2, None)  # as a slow destructor would
    """)
    watch("python", "train.py").assert_clean()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    ],
)
def test_a_script_is_quoted_rightly_however_it_was_saved(encode):
    name = forking_script("dist.recv(torch.ones(1), 1 - rank)  # <- café \x1b[31m", name="mon répertoire/my train.py")
    Path(name).write_bytes(encode(Path(name).read_text()))
    done = watch("python", name)
    site = done.findings[0]["sites"][0]
    assert site["file"] == name and site["source"][-1][1].endswith("# <- café \x1b[31m")
    assert "café \\x1b[31m" in done.stderr and "\x1b" not in done.stderr
