"""On real NCCL a wait holds up a stream and not the thread. These records are written by hand, for want of GPUs."""

import pytest

from devcheck.diagnosis import records as r
from devcheck.diagnosis.job import Job
from devcheck.diagnosis.source import Sources
from devcheck.diagnosis.verdict import diagnose


def verdict(*queues):
    """A queue is the (group, operation, count) that a rank has issued, or None for a rank whose host runs on."""
    job = Job()
    for rank, queue in enumerate(queues):
        process = job.add(r.ProcessRecord(pid=rank + 1))
        groups = [r.GroupRecord(number, str(number or "world"), (0, 1), "nccl") for number in (0, 1)]
        job.read(process, [r.WorldRecord(rank, 2, "", "port 1"), *groups, r.JoinedRecord()])
        tickets = []
        for number, (group, operation, count) in enumerate(queue or []):
            signature = r.Signature(operation, True, dtype="float32", item_bytes=4, shape=(count,), count=count)
            spot = r.Spot((r.Frame("train.py", 1, "main"),), operation)
            job.read(process, [r.CallRecord(number, group, group, signature, spot, on_stream=True), number])
            tickets.append((group, sum(lane == group for lane, _ in tickets)))
        job.observe(process, r.State(0, process.operations, queued=tickets, busy=True))
    found = diagnose(job, Sources())
    return [each.finding.code for each in found.conclusions], bool(found.standstills)


A, B = (0, "all_reduce", 8), (1, "all_reduce", 8)


@pytest.mark.parametrize(
    ("queues", "expected"),
    [
        (([A, B], [A, B]), ([], False)),
        (([A, A, B], [A]), ([], False)),
        (([A], None), ([], False)),
        (([A], [B]), (["deadlock"], True)),
        (([A, A, B], [A, B, A]), (["deadlock"], True)),
        (([A, A], [A, (0, "broadcast", 8)]), (["collective-mismatch"], True)),
        (([(0, "all_reduce", 1)], [(0, "barrier", 0)]), (["collective-mismatch"], False)),
    ],
)
def test_a_stream_is_stuck_only_when_its_oldest_operation_can_never_complete(queues, expected):
    assert verdict(*queues) == expected
