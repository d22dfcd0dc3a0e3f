"""One diagnosis in each phase of a wide job, from records that are made up in memory, as the agent would write them."""

from collections.abc import Callable

from measuring import ratios, seconds, show, spread

from devcheck.diagnosis import coverage, timeline
from devcheck.diagnosis import records as r
from devcheck.diagnosis.job import Job
from devcheck.diagnosis.source import Sources
from devcheck.diagnosis.stalls import stall_finding
from devcheck.diagnosis.verdict import diagnose

PER_NODE, ROWS = 8, 100
FRAMES = (r.Frame("train.py", 1, "main"),)
CLOSED = r.Failure("RuntimeError", "Connection closed by peer", FRAMES, "")
Story = tuple[list[r.AnyRecord], r.State | None]  # of one rank


def joining(rank: int, size: int) -> list[r.AnyRecord]:
    return [
        r.WorldRecord(rank, size, "node0", "port 1"),
        r.GroupRecord(0, "world", (), "nccl", 10),
        r.CreationRecord(0, 0, "init_process_group", r.Spot(FRAMES)),
    ]


def call(number: int, lane: int, operation: str, on_stream: bool = False, **more: int) -> list[r.AnyRecord]:
    signature = r.Signature(operation, True, dtype="float32", item_bytes=4, shape=(4,), count=4, **more)
    return [r.CallRecord(number, 0, lane, signature, r.Spot(FRAMES, operation), on_stream), number]


def training(rank: int, size: int, on_stream: bool = False) -> list[r.AnyRecord]:
    samples = [r.BatchRecord(0, "0 batches", count, FRAMES, rank * 4 + count) for count in range(4)]
    return [*joining(rank, size), r.JoinedRecord(), *call(0, 1, "all_reduce", on_stream), *[0] * (ROWS - 1), *samples]


def waiting(records: list[r.AnyRecord], lane: int, position: int) -> Story:
    return records, r.State(1, 0, still_s=5, waits=[r.Wait([(lane, position)])])


def half_have_joined(rank: int, size: int) -> Story:
    return waiting(joining(rank, size), 0, 0) if rank % 2 else ([], r.State(1, 0))


def running(rank: int, size: int) -> Story:
    return training(rank, size), r.State(1, 0)


def half_are_late(rank: int, size: int) -> Story:
    return waiting([*training(rank, size), 0], 1, ROWS) if rank % 2 else running(rank, size)


def half_have_exited(rank: int, size: int) -> Story:
    return half_are_late(rank, size) if rank % 2 else ([*training(rank, size), r.ExitRecord(1)], None)


def ring_of_receives(rank: int, size: int) -> Story:
    return waiting([*training(rank, size), *call(1, 2, "recv", peer=(rank + 1) % size)], 2, 0)


def chain_behind_a_slow_rank(rank: int, size: int) -> Story:
    return ring_of_receives(rank, size) if rank < size - 1 else running(rank, size)


def mismatch_on_nccl(rank: int, size: int) -> Story:
    records = [*training(rank, size, True), *call(1, 1, "all_gather" if rank % 2 else "all_reduce", True)]
    return records, r.State(
        1, 0, time=5, launches=[r.Launch([(1, ROWS)], [], True)], host=r.Host(0, [0], [], False, "stream")
    )


def one_has_crashed(rank: int, size: int) -> Story:
    if rank == 1:
        return [*training(rank, size), r.CrashRecord(r.Failure("KeyError", "", FRAMES, ""), 1), r.ExitRecord(1)], None
    fallout = [0, r.FailedRecord([(1, ROWS)], CLOSED.message, 2), r.CrashRecord(CLOSED, 2), r.ExitRecord(2)]
    return [*training(rank, size), *fallout], None


def half_have_timed_out(rank: int, size: int) -> Story:
    failure = r.Failure("RuntimeError", "Timed out waiting 10000ms", FRAMES, "")
    ending = [0, r.FailedRecord([(1, ROWS)], failure.message, 2), r.CrashRecord(failure, 2), r.ExitRecord(2)]
    return ([*training(rank, size), *ending], None) if rank % 2 else running(rank, size)


def each_makes_only_its_own_group(rank: int, size: int) -> Story:
    pair = r.GroupRecord(1, "1", (rank // 2 * 2, rank // 2 * 2 + 1), "gloo")
    return waiting([*training(rank, size), pair, r.CreationRecord(1, 2, "new_group", r.Spot(FRAMES))], 2, 0)


PHASES = [half_have_joined, running, half_are_late, half_have_exited, ring_of_receives, chain_behind_a_slow_rank]
PHASES += [mismatch_on_nccl, one_has_crashed, half_have_timed_out, each_makes_only_its_own_group]


def diagnosis_seconds(phase: Callable[[int, int], Story], size: int) -> float:
    stories = [phase(rank, size) for rank in range(size)]

    def read_and_diagnose() -> None:
        job, sources = Job(), Sources()
        for rank, (records, state) in enumerate(stories):
            places = {
                "RANK": rank,
                "LOCAL_RANK": rank % PER_NODE,
                "LOCAL_WORLD_SIZE": PER_NODE,
                "TORCHELASTIC_RUN_ID": 1,
            }
            header = r.ProcessRecord(rank + 2, parent=1, seat={name: str(value) for name, value in places.items()})
            process = job.add(header, f"node{rank // PER_NODE}")
            job.read(process, [r.VersionsRecord({}), *records])
            if state:
                state.operations = process.operations
                job.observe(process, state)
        conclusions = diagnose(job, sources).conclusions
        stall_finding(job, 1, sources), coverage.gaps(job, []), coverage.remote_ranks(job)
        timeline.timeline(job, conclusions, sources), timeline.waits(job, conclusions, sources)

    return seconds(read_and_diagnose)


def main() -> None:
    for phase in PHASES:
        narrow, wide = ([diagnosis_seconds(phase, size) for _ in range(3)] for size in (1_024, 4_096))
        name = phase.__name__.replace("_", " ").replace("nccl", "NCCL")
        show(
            f"diagnosis of 4,096 ranks: {name}", spread(wide, " s"), f"{spread(ratios(wide, narrow))} times 1,024 ranks"
        )
