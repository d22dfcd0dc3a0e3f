"""The programs that are tested on gloo get the same findings on NCCL."""

import pytest
from hangs import PROGRAMS
from on_standin import moved_to_nccl
from programs import check, run_table

pytestmark = pytest.mark.standin

LEFT_OUT = {
    "tags-differ": "NCCL has no tags",
    "all-receive-from-anyone": "NCCL refuses the call",
    "server-receives-from-anyone": "NCCL refuses the call",
    "legal-shapes": "NCCL refuses sparse tensors",
    "refused-call-is-caught": "NCCL takes the call",
    "new-group-on-one-rank": "without `device_id=`, it waits for nobody",
    "error-behind-finally": "NCCL's barrier passes for the other rank's all-reduce",
    "issued-is-not-blocked": "a group's first use blocks the host",
    "thread-ends-the-wait": "both threads use one stream",
    "timeout-is-caught": "NCCL's timeout cannot be caught",
    "leaves-without-waiting": "the sender waits in its first send",
    "timeout-for-a-stopped-rank": "see test_timeouts.py",
    "own-timeout-for-a-slow-rank": "see test_timeouts.py",
    "timeout-behind-a-rank-that-only-waits-too": "see test_timeouts.py",
    "connection-breaks-with-every-rank-alive": "see test_timeouts.py",
}
MOVED = {name: moved_to_nccl(program) for name, program in PROGRAMS.items() if name not in LEFT_OUT}


@pytest.fixture(scope="module")
def outcomes(standin, tmp_path_factory):
    return run_table(MOVED, tmp_path_factory.mktemp("programs"), on_standin=True)


@pytest.mark.parametrize("name", MOVED)
def test_a_program_gets_its_one_finding_or_none(outcomes, name):
    outcome, file = outcomes[name]
    # The stand-in's kernels compute nothing, so warnings about values mean nothing here.
    errors = [each for each in outcome["findings"] if each["severity"] == "error"]
    check(MOVED[name], {**outcome, "findings": errors}, file)
