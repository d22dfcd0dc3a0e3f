"""Virtual GPUs against a judge: torch's own CUDA path, on the stand-in or on a real GPU."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
from support import needs_gpu, torchrun, watch

HERE = Path(__file__).parent
SHARE = os.environ.get("JUDGED_SHARE", "0.25")  # of torch's operators; the choice is seeded
KNOWN = {line for line in (HERE / "disagreements.txt").read_text().splitlines() if not line.startswith("#")}


def outcomes(file):
    """The error's type, or else the results' devices."""
    lines = map(json.loads, Path(file).read_text().splitlines())
    return {call: detail if kind == "ok" else kind for call, (kind, detail) in lines if kind != "begun"}


def on_virtual_gpus(count, *command):
    settings = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    watch(*command, options=["--virtual-gpus", count], env=settings, timeout=600)
    return outcomes("virtual.jsonl")


def placements_disagree(gpus, **process_options):
    command = ["python", HERE / "placements.py", "--share", SHARE]
    for _ in range(20):
        if subprocess.run([*command, "judge.jsonl"], capture_output=True, **process_options).returncode == 0:
            break
    judge, virtual = outcomes("judge.jsonl"), on_virtual_gpus(gpus, *command, "virtual.jsonl")
    both = judge.keys() & virtual.keys()
    assert len(both) > 0.95 * len(judge) > 2000 * float(SHARE)
    return {call: (judge[call], virtual[call]) for call in both - KNOWN if judge[call] != virtual[call]}


@pytest.mark.standin
def test_operators_take_the_placements_that_aten_takes(standin):
    def limit_memory():  # the stand-in's garbage can be the size of a result
        resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))

    settings = {**os.environ, "STANDIN_GPUS": "2", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    assert placements_disagree(2, env=settings, preexec_fn=limit_memory) == {}


@pytest.mark.gpu
@needs_gpu
def test_operators_take_the_placements_that_a_real_gpu_takes():
    assert placements_disagree(1, env={**os.environ, "CUDA_VISIBLE_DEVICES": "0"}) == {}


@pytest.mark.standin
def test_collectives_take_the_arguments_that_nccls_backend_takes(standin):
    command = [*torchrun(), HERE / "collectives.py"]
    subprocess.run([*command, "judge.jsonl"], check=True, capture_output=True)
    assert on_virtual_gpus(2, *command, "virtual.jsonl") == outcomes("judge.jsonl")


def test_every_operator_runs_on_the_second_gpu_or_is_a_limit():
    done = watch("python", HERE / "samples.py", SHARE, options=["--virtual-gpus", 2], timeout=600)
    done.assert_clean()
    fates = json.loads(done.stdout)
    assert {name: fate for name, fate in fates.items() if fate not in ("runs", "limit")} == {}
    assert list(fates.values()).count("runs") > 0.97 * len(fates) > 500 * float(SHARE)
