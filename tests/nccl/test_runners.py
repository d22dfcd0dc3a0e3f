"""pytest goes on after a hang on NCCL, where no rank notices that its peer has been ended."""

import subprocess
import sys

import pytest
from support import script

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("standin")]

TESTS = """
import pytest, subprocess

def hang():
    dist.barrier()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1).cuda())
    dist.barrier()

def join(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)

@pytest.mark.ranks(2)
def test_forked_ranks_hang(): hang()

def test_own_process_hangs(tmp_path):
    with subprocess.Popen([sys.executable, __file__, tmp_path / "store"]):
        join(0, tmp_path / "store")
        try:
            hang()
        finally:
            dist.is_initialized() and dist.destroy_process_group()

@pytest.mark.ranks(2)
def test_ranks_that_run_pytest_anew(): dist.barrier()

if __name__ == "__main__":
    join(1, sys.argv[1]), hang()
"""


def test_each_hang_fails_only_its_own_test():
    command = [sys.executable, "-m", "pytest", "--devcheck", "--tb=line", script(TESTS, "test_it.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert "2 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("_hang - error[") + done.stdout.count("_hangs - error[") == 2, done.stdout
