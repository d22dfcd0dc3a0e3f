"""The plugin, as a library's maintainers would run it."""

import subprocess
import sys
import textwrap
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from support import PRELUDE, script, torchrun, watch

SUITE = """
import multiprocessing, subprocess, tempfile, pytest

def join(rank, store, body):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    body()
    dist.destroy_process_group()

def spawn(body):
    torch.multiprocessing.spawn(join, (tempfile.mktemp(dir="."), body), 2)

def hang():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1).cuda())
    dist.barrier()

def add():
    dist.all_reduce(total := torch.ones(1).cuda())
    assert total.item() == 2

def refuse():
    raise ValueError("bad input")

"""


def run_pytest(tests, *options):
    """Each test's outcome and text, and pytest's output."""
    script(SUITE + textwrap.dedent(tests), "test_it.py")
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return outcomes(done.stdout + done.stderr), done.stdout


def outcomes(output):
    assert Path("junit.xml").exists(), output
    found = {}
    for case in ET.parse("junit.xml").iter("testcase"):
        found[case.get("name").removeprefix("test_")] = " ".join(f"{each.tag}: {each.text}" for each in case)
    return found


def assert_outcomes(found, **expected):
    """An empty text is a pass."""
    starts = {name: text[: len(expected.get(name) or text)] for name, text in found.items()}
    assert starts == expected, "\n\n".join(found.values())


HANG = "failure: error[missing-collective]"


@pytest.mark.slow
def test_a_hang_fails_only_its_own_test_however_its_ranks_were_started():
    found, _ = run_pytest(
        """
        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                yield lambda body: pool.starmap(join, [(at, os.path.abspath(body.__name__), body) for at in (0, 1)], 1)

        def test_spawned():
            with pytest.raises(Exception):
                spawn(hang)
        def test_expected():
            with pytest.raises(Exception, match="bad input"):
                spawn(refuse)

        def lightning():
            from lightning.fabric import Fabric
            Fabric(accelerator="cuda", devices=2).launch()
        def test_lightning_hangs(): lightning(), hang()
        def test_lightning_adds(): lightning(), add()

        @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
        def test_misplaced(): torch.ones(2).cuda(1) + torch.ones(2)
        def test_plain(): assert 1 == 2
        def test_limit(): import flash_attn

        def test_pool_adds(pool): pool(add)
        def test_pool_hangs(pool): pool(hang)
        """,
        "--virtual-gpus=2",
    )
    assert_outcomes(
        found,
        spawned=HANG,
        expected="",
        pool_adds="",
        pool_hangs=HANG,
        lightning_hangs=HANG,
        lightning_adds="",
        misplaced="failure: error[device-mismatch]",
        plain="failure: >",
        limit="skipped",
    )


MARKED = """
@pytest.fixture
def seen(): return []

@pytest.mark.ranks(2)
@pytest.mark.parametrize("size", [1, 3])
def test_adds(size, seen, tmp_path):
    seen.append(size), torch.cuda.is_available() and add()
    assert seen == [size] and dist.get_world_size() == 2 and tmp_path.is_dir()

@pytest.mark.ranks(2)
def test_asserts():
    assert [dist.get_rank()] == [0]
    dist.barrier()

@pytest.mark.ranks(2)
def test_skips(): pytest.skip("not today")
"""
OF_MARKED = {
    "adds[1]": "",
    "adds[3]": "",
    "asserts": "failure: rank 1: AssertionError: assert [1] == [0]",
    "skips": "skipped",
}


def test_marked_tests_run_on_gloo_without_any_option():
    assert_outcomes(run_pytest(MARKED)[0], **OF_MARKED)


def test_marked_tests_under_xdist_with_warnings_and_expected_codes():
    Path("pytest.ini").write_text("[pytest]\nvirtual_gpus = 2\n")
    found, output = run_pytest(
        MARKED
        + textwrap.dedent("""
        def test_uses_cuda_first(): torch.ones(1).cuda()
        @pytest.mark.ranks(2)
        def test_hangs(): hang()
        @pytest.mark.ranks(2)
        def test_long_after_a_hang(): time.sleep(1.5)
        @pytest.mark.ranks(2)
        @pytest.mark.devcheck(expect="missing-collective")
        def test_must_hang(): hang()
        @pytest.mark.devcheck(expect="deadlock")
        def test_does_not_hang(): pass
        @pytest.mark.ranks(2)
        def test_strays(): add(), torch.ones(1).cuda(0)
        @pytest.mark.ranks(3)
        def test_too_wide(): pass
        """),
        "-n1",
    )
    others = {
        "uses_cuda_first": "",
        "hangs": HANG,
        "long_after_a_hang": "",
        "must_hang": "",
        "strays": "",
        "too_wide": "skipped",
    }
    assert_outcomes(found, **OF_MARKED, **others, does_not_hang="failure: devcheck did not find")
    assert "test_it.py::test_strays\nwarning[stray-context]" in output and output.count("warning[") == 1


def test_it_imports_no_torch_until_it_is_asked():
    Path("test_it.py").write_text(
        "import sys\ndef test(): assert not {'torch', '_devcheck', 'msgspec'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True).returncode == 0


def test_under_watch_a_stuck_job_leaves_its_test_runner_and_its_sweep_alive():
    script(SUITE + "def test_hangs(): spawn(hang)\ndef test_next(): pass", "test_it.py")
    Path("train.py").write_text(
        PRELUDE + "dist.init_process_group('gloo')\ndist.recv(torch.ones(1), 1 - dist.get_rank())"
    )
    done = watch(
        "sh", "-c", f"{' '.join(torchrun())} train.py; pytest --junitxml=junit.xml", options=["--virtual-gpus", 2]
    )
    assert (done.status, done.codes) == (1, ["deadlock", "missing-collective"]), done.stderr
    assert_outcomes(outcomes(done.stderr), hangs="failure", next="")


def test_under_watch_a_sweep_that_forks_its_ranks_goes_on():
    script("""
        import multiprocessing
        def main(rank, trial):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{trial}", rank=rank, world_size=2)
            dist.barrier() if trial else dist.recv(torch.ones(1), 1 - rank)
        for trial in range(2):
            ranks = [multiprocessing.get_context("fork").Process(target=main, args=(at, trial)) for at in range(2)]
            [each.start() for each in ranks], [each.join() for each in ranks]
            print([each.exitcode for each in ranks])
    """)
    done = watch("python", "train.py")
    assert (done.status, done.codes, done.stdout) == (1, ["deadlock"], "[-9, -9]\n[0, 0]\n"), done.stderr


@pytest.mark.parametrize("fault, codes", [("", []), ("model.module.bias.data += rank", ["replica-divergence"])])
def test_steps_ends_an_endless_training_cleanly(fault, codes):
    script(f"""
        dist.init_process_group("gloo")
        model, rank = DDP(nn.Linear(2, 2)), dist.get_rank()
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.rand(2) + rank).sum().backward()
            optimizer.step()
            {fault}
    """)
    done = watch(*torchrun(), "train.py", options=["--steps", 8])
    assert (done.status, done.codes) == (0, codes), done.stderr
    assert "ended the job after the steps that were asked for" in done.stderr
