import json
import subprocess
from pathlib import Path

import pytest
from support import devcheck, needs_gpu

RUNNER = Path(__file__).with_name("conformance.py")
LINES = [line for line in RUNNER.with_suffix(".txt").read_text().splitlines() if line and line[0] != "#"]


@pytest.fixture(scope="module")
def virtual_faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    done = devcheck("watch", "--strict", "--virtual-gpus", 2, "--", "python", RUNNER, "faults.json", cwd=folder)
    assert done.status == 0, done.stderr  # an error that the script catches is no finding
    return json.loads((folder / "faults.json").read_text())


@pytest.mark.smoke
@pytest.mark.parametrize("line", LINES, ids=lambda line: line[:60])
def test_virtual_gpus_do_what_cuda_does(virtual_faults, line):
    assert virtual_faults[line] == ""


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("watcher", [[], ["devcheck", "watch", "--strict", "--"]])
def test_real_gpus_do_what_the_table_says(watcher):
    subprocess.run([*watcher, "python", RUNNER, "faults.json"], check=True)
    assert {line: fault for line, fault in json.loads(Path("faults.json").read_text()).items() if fault} == {}
