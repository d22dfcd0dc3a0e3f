"""`triage` on what torch's CUDA build writes when its watchdog ends a job."""

from pathlib import Path

import pytest
from dead_jobs import die, verdict

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("standin")]

DUMPING = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000", "TORCH_NCCL_COORD_CHECK_MILSEC": "100"}
FAULTS = {
    "late": ("time.sleep(60 * (rank == 2))\ndist.all_reduce(ones())", "collective-timeout"),
    "other": ("dist.broadcast(ones(), 0) if rank == 2 else dist.all_reduce(ones())", "collective-mismatch"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_log_and_the_dumps_blame_the_rank_at_fault(fault):
    body, code = FAULTS[fault]
    die(body + "\ntorch.cuda.synchronize()\ntime.sleep(60)", "nccl", **DUMPING)
    assert verdict("job.log", "dumps") == [(code, [2])], Path("job.log").read_text()
    assert verdict("job.log") in ([(code, [2])], [("collective-timeout", [])])
