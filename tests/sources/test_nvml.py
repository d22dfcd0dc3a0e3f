import contextlib
import os
import subprocess
from pathlib import Path

import pynvml
import pytest
from support import GATE, Running, devcheck, forking_script, needs_gpu, open_gate, script, torchrun

GIB, CONTEXT = 1 << 30, 400 << 20
GPUS = ["gpu GPU-aaaa Model 0 0", "gpu GPU-bbbb Model 0 0", "gpu GPU-cccc Model 0 0"]


@pytest.fixture
def driver(nvml_library, monkeypatch, tmp_path):
    def serve(*lines):
        Path("next").write_text("\n".join(lines))
        Path("next").replace("driver")

    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library))
    monkeypatch.setenv("NVML_STAND_IN", str(tmp_path / "driver"))
    return serve


@pytest.fixture
def rank():
    with contextlib.ExitStack() as stack:

        def start(number, **environment):
            seat = {"RANK": str(number), "LOCAL_RANK": str(number), "MASTER_PORT": "1", **environment}
            return stack.enter_context(subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=seat)).pid

        yield start


def probe():
    done = devcheck("probe", "--json", "result.json")
    assert done.status == 0, done.stderr
    return done


def test_no_driver_is_a_normal_answer(driver):
    driver(f"init {pynvml.NVML_ERROR_DRIVER_NOT_LOADED}")
    done = probe()
    assert "no NVIDIA driver" in done.stdout and done.codes == [] and "torch" in done.document["versions"]


@pytest.mark.parametrize(
    ("visible", "holdings", "summary"),
    [
        (None, [(0, 0, GIB), (1, 1, GIB)], None),
        (None, [(0, 0, GIB), (1, 1, GIB), (1, 0, CONTEXT)], "rank 1 holds memory on GPU 0, which belongs to rank 0"),
        (None, [(0, 0, GIB), (1, 0, GIB)], "rank 1 holds memory on GPU 0, which belongs to rank 0"),
        (None, [(0, 1, GIB), (1, 2, GIB)], None),
        (None, [(0, 0, GIB), (0, 1, 0), (0, 2, 0), (1, 0, 0), (1, 1, GIB), (1, 2, 0)], None),
        (None, [(0, 0, GIB), (1, 1, GIB), (1, 2, 2 * GIB)], None),
        (
            None,
            [(0, 1, GIB), (1, 2, GIB), (0, 0, CONTEXT)],
            "rank 0 holds memory on GPU 0, which the job did not select",
        ),
        (
            "GPU-cc,GPU-aa",
            [(0, 2, GIB), (1, 0, GIB), (0, 0, GIB)],
            "rank 0 holds memory on GPU 0, which belongs to rank 1",
        ),
        ("2,1", [(0, 2, GIB), (1, 1, GIB), (1, 2, CONTEXT)], "rank 1 holds memory on GPU 2, which belongs to rank 0"),
    ],
)
def test_a_rank_on_a_gpu_that_is_not_its_own_is_a_stray(driver, rank, visible, holdings, summary):
    pids = [rank(number, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})) for number in (0, 1)]
    driver(*GPUS, *(f"process {gpu} {pids[number]} {size}" for number, gpu, size in holdings))
    done = probe()
    assert [finding["summary"] for finding in done.findings] == [summary] * bool(summary)
    assert f"PID {pids[1]}" in done.stdout and "rank 1" in done.stdout and "4,096 MiB of 16,384 MiB" in done.stdout


def test_the_ranks_of_two_jobs_may_share_a_gpu(driver, rank):
    driver(*GPUS, f"process 0 {rank(0)} {GIB}", f"process 0 {rank(1, MASTER_PORT='2')} {GIB}")
    assert probe().codes == []


@pytest.mark.parametrize(
    "lines",
    [
        [*GPUS, f"process 0 {2**31 - 1} {GIB}"],
        [*GPUS, f"process 0 {os.getpid()} -1"],
        ["gpu GPU-aaaa Model 1 0"],
        [f"gpu GPU-aaaa Model 0 {pynvml.NVML_ERROR_NO_PERMISSION}"],
        [f"gpu GPU-aaaa Model 0 {pynvml.NVML_ERROR_GPU_IS_LOST}"],
        [f"init {pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}"],
    ],
)
def test_what_nvml_does_not_show_is_never_called_clean(driver, lines):
    driver(*lines)
    done = probe()
    assert "cannot tell" in done.stdout and "no rank is on" not in done.stdout and done.document["survey"]["unknowns"]


def test_a_run_samples_nvml_and_shows_ranks_by_gpu(driver):
    driver(*GPUS)
    forking_script(GATE + "print('pid', rank, os.getpid(), flush=True)\ngate('go')")
    running = Running.watch("python", "train.py")
    running.until("pid", 2)
    pids = dict(line.split()[1:] for line in running.output.splitlines())
    holdings = [(0, "0", 4 * GIB), (1, "1", 4 * GIB), (0, "1", CONTEXT)]
    driver(*GPUS, *(f"process {gpu} {pids[number]} {size}" for gpu, number, size in holdings))
    running.until("warning[stray-context]: rank 1 holds memory on GPU 0, which belongs to rank 0")
    open_gate("go")
    done = running.finish()
    assert done.status == 0 and "also, 400 MiB" in done.stderr and "on real GPUs" in done.stderr


@pytest.mark.gpu
@needs_gpu
def test_the_real_driver_shows_a_watched_rank_and_two_ranks_on_one_gpu_are_named():
    script(GATE + "torch.ones(1).cuda()\nprint('ready', flush=True)\ngate('go')\n"
           "dist.init_process_group('nccl')\ndist.all_reduce(torch.ones(1).cuda())  # <-")  # fmt: skip
    running = Running.watch(*torchrun(), "train.py")
    running.until("ready", 2)
    assert probe().document["survey"]["gpus"][0]["uuid"].startswith("GPU-")
    open_gate("go")
    running.finish().assert_blames("duplicate-device")
