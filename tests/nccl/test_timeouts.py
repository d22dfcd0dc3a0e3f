"""torch's watchdog ends these jobs, by aborting the ranks that waited."""

import pytest
from on_standin import IS_NCCL2, nccl
from programs import check, run_table

pytestmark = pytest.mark.standin

SHORT = "'nccl', timeout=timedelta(seconds=4)"
# The late rank stays where it is until the other has died.
UNTIL_RANK_0_DIES = """
import psutil
pids = [None] * size
dist.all_gather_object(pids, os.getpid(), dist.new_group(backend="gloo", timeout=timedelta(seconds=60)))
def linger():
    while psutil.pid_exists(pids[0]): time.sleep(0.05)  # <-
    os.kill(os.getpid(), signal.SIGTERM)
"""


def late(body, *says, **options):
    return nccl(UNTIL_RANK_0_DIES + body, "collective-timeout", *says, **{"joining": SHORT, "blamed": [1], **options})


PROGRAMS = {
    "late-for-a-barrier": late(
        "if rank == 1:\n    linger()\ndist.barrier()", "rank 1 was over 4 s late for `barrier()`"
    ),
    "waiter-polls": late(
        "if rank == 1:\n    linger()\nwork = dist.all_reduce(ones(), async_op=True)\n"
        "while not work.is_completed():\n    sum(range(1000))\ntime.sleep(20)"
    ),
    "late-behind-a-rank-that-only-waits-too": late(
        "pairs = [dist.new_group(ranks, timeout=timedelta(seconds=4)) for ranks in ([0, 1], [1, 2])]\n"
        "own = pairs[max(0, rank - 1) : rank + 1][::-1]\n[dist.barrier(each) for each in own]\n"
        "if rank == 2:\n    linger()\n[dist.all_reduce(ones(), group=each) for each in own]",
        ranks=3,
        blamed=[2],
    ),
    "late-for-a-first-message": late(  # the receiver waits in the store, for the sender to make their communicator
        "if rank == 0:\n    while True:\n        time.sleep(0.05)  # <-\ntry:\n    dist.recv(ones(), 0)\n"
        "finally:\n    os.kill(pids[0], signal.SIGTERM)",
        blamed=[0],
    ),
    "network-goes-down": nccl(
        """
        os.environ["STANDIN_DIR"] = os.getcwd()
        open("network-down", "w").close()
        dist.all_reduce(ones())  # <-
        """,
        "transport-failure",
        "every member was in `all_reduce()`",
        joining=SHORT,
        blamed=[],
    ),
    "slow-but-in-time": nccl("time.sleep(2 * rank)\ndist.barrier()", joining=SHORT),
}
if IS_NCCL2:  # there the receiver waits inside NCCL, where no timeout applies
    del PROGRAMS["late-for-a-first-message"]


@pytest.fixture(scope="module")
def outcomes(standin, tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"), on_standin=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_its_one_finding_or_none(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
