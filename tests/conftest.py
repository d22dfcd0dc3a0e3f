import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pynvml
import pytest
from on_standin import GPUS, LIBRARY
from support import ADDRESSES

PR_SET_CHILD_SUBREAPER = 36


@pytest.fixture(scope="session", autouse=True)
def environment():
    # Orphans become children of the tests, where the leak check finds them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "FORCE_COLOR", "NO_COLOR", "PYTHONUNBUFFERED"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def namespaces():
    names = [f"devcheck-{os.getpid()}-{node}" for node in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces need iproute2 and root")
    steps = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [
            f"-n {name} {step}" for step in (f"addr add {address}/30 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    stride = f"-DSTRIDE={ctypes.sizeof(pynvml.c_nvmlProcessInfo_v3_t)}"
    source = Path(__file__).parents[1] / "standin/nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", stride, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture(scope="module")
def standin(nvml_library, tmp_path_factory):
    """Every process that the module's tests start has GPUs, and torch takes its real CUDA and NCCL paths."""
    assert LIBRARY.exists(), "run `make test-standin`"
    folder = tmp_path_factory.mktemp("standin")
    (folder / "driver").write_text("".join(f"gpu GPU-{number} Stand-in 0 0\n" for number in range(GPUS)))
    settings = {
        "LD_PRELOAD": LIBRARY,
        "LD_LIBRARY_PATH": nvml_library,
        "NVML_STAND_IN": folder / "driver",
        "STANDIN_DIR": folder,
        "STANDIN_GPUS": GPUS,
        "TORCH_FR_DUMP_TEMP_FILE": folder / "trace_",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, str(value))
        yield folder


@pytest.fixture(autouse=True)
def own_folder_and_no_leaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    # Helpers such as multiprocessing's resource tracker end by themselves, a moment after their parent.
    _, left = psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, timeout=10)
    names = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert not names
