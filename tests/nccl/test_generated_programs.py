"""DEVCHECK_REAL_EXAMPLES sets how many programs are run."""

import generated
import pytest
from on_standin import nccl
from programs import run_table

pytestmark = pytest.mark.standin

HANGS = {"missing-collective", "collective-mismatch", "deadlock"}


def is_right(job, outcome):
    """NCCL buffers what is small, so a dropped or swapped call may go unnoticed. It must never hang unnamed."""
    codes = [finding["code"] for finding in outcome["findings"]]
    if outcome["gaps"] or outcome["stopped"] == "timeout":
        return False
    if not job.fault:
        return not codes and outcome["status"] == 0
    if not codes:
        return job.fault in ("drop", "swap") and outcome["status"] == 0
    return codes[0] in ({"rank-crash"} if job.fault == "crash" else HANGS)


def test_with_several_streams_every_hang_is_proved_and_no_correct_program_is_blamed(standin, tmp_path):
    jobs = generated.some("DEVCHECK_REAL_EXAMPLES", 30)
    table = {
        f"program-{at}": nccl(generated.source(job, generated.WHIMS_ON_A_GPU.format(seed=at)), ranks=len(job.programs))
        for at, job in enumerate(jobs)
    }
    outcomes = run_table(table, tmp_path, on_standin=True)
    pairs = zip(jobs, outcomes.items(), strict=True)
    assert not [(name, job, each["findings"]) for job, (name, (each, _)) in pairs if not is_right(job, each)]
    assert any(each["stopped"] == "proof" for each, _ in outcomes.values())
