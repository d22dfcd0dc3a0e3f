"""One diagnosis in each phase of a wide job, from records that are made up in memory, as the agent would write them."""

import gc
from collections.abc import Callable

from measuring import ratios, seconds, show, spread

from devcheck.checks.outcome import outcome_of
from devcheck.checks.verdict import diagnose
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.protocol.collectives import (
    CallRecord,
    CreationRecord,
    FailedRecord,
    GroupRecord,
    JoinedRecord,
    WorldRecord,
)
from devcheck.protocol.encoding import Record
from devcheck.protocol.processes import CrashRecord, ExitRecord, ProcessRecord, VersionsRecord
from devcheck.protocol.state import Host, Launch, State, Wait
from devcheck.protocol.training import BatchRecord
from devcheck.protocol.values import CallSite, Failure, Frame, Signature

PER_NODE, COLLECTIVES = 8, 100
FRAMES = (Frame("train.py", 1, "main"),)
CLOSED = Failure("RuntimeError", "Connection closed by peer", FRAMES, "")
Records = list[Record | list[int]]
Story = tuple[Records, State | None]  # of one rank


def joining(rank: int, size: int) -> Records:
    return [
        WorldRecord(rank, size, "node0", "port 1"),
        GroupRecord(0, "world", (), "nccl", 10),
        CreationRecord(0, 0, "init_process_group", CallSite(FRAMES)),
    ]


def call(number: int, sequence: int, operation: str, on_stream: bool = False, **more: int) -> Records:
    signature = Signature(operation, True, dtype="float32", item_bytes=4, shape=(4,), count=4, **more)
    return [CallRecord(number, 0, sequence, signature, CallSite(FRAMES, operation), on_stream), [number]]


def training(rank: int, size: int, on_stream: bool = False) -> Records:
    samples = [BatchRecord(0, 0, "", count, FRAMES, rank * 4 + count) for count in range(4)]
    return [
        *joining(rank, size),
        JoinedRecord(),
        *call(0, 1, "all_reduce", on_stream),
        [0] * (COLLECTIVES - 1),
        *samples,
    ]


def waiting(records: Records, sequence: int, position: int) -> Story:
    return records, State(1, 0, still_s=5, waits=[Wait([(sequence, position)])])


def half_have_joined(rank: int, size: int) -> Story:
    return waiting(joining(rank, size), 0, 0) if rank % 2 else ([], State(1, 0))


def running(rank: int, size: int) -> Story:
    return training(rank, size), State(1, 0)


def half_are_late(rank: int, size: int) -> Story:
    return waiting([*training(rank, size), [0]], 1, COLLECTIVES) if rank % 2 else running(rank, size)


def half_have_exited(rank: int, size: int) -> Story:
    return half_are_late(rank, size) if rank % 2 else ([*training(rank, size), ExitRecord(1)], None)


def ring_of_receives(rank: int, size: int) -> Story:
    return waiting([*training(rank, size), *call(1, 2, "recv", peer=(rank + 1) % size)], 2, 0)


def chain_behind_a_slow_rank(rank: int, size: int) -> Story:
    return ring_of_receives(rank, size) if rank < size - 1 else running(rank, size)


def mismatch_on_nccl(rank: int, size: int) -> Story:
    records = [*training(rank, size, True), *call(1, 1, "all_gather" if rank % 2 else "all_reduce", True)]
    return records, State(
        1, 0, time=5, launches=[Launch([(1, COLLECTIVES)], [], True)], host=Host(0, [0], [], False, "stream")
    )


def one_has_crashed(rank: int, size: int) -> Story:
    if rank == 1:
        return [*training(rank, size), CrashRecord(Failure("KeyError", "", FRAMES, ""), 1), ExitRecord(1)], None
    fallout = [[0], FailedRecord([(1, COLLECTIVES)], CLOSED.message, 2), CrashRecord(CLOSED, 2), ExitRecord(2)]
    return [*training(rank, size), *fallout], None


def half_have_timed_out(rank: int, size: int) -> Story:
    failure = Failure("RuntimeError", "Timed out waiting 10000ms", FRAMES, "")
    ending = [[0], FailedRecord([(1, COLLECTIVES)], failure.message, 2), CrashRecord(failure, 2), ExitRecord(2)]
    return ([*training(rank, size), *ending], None) if rank % 2 else running(rank, size)


def each_makes_only_its_own_group(rank: int, size: int) -> Story:
    pair = GroupRecord(1, "1", (rank // 2 * 2, rank // 2 * 2 + 1), "gloo")
    return waiting([*training(rank, size), pair, CreationRecord(1, 2, "new_group", CallSite(FRAMES))], 2, 0)


PHASES = [half_have_joined, running, half_are_late, half_have_exited, ring_of_receives, chain_behind_a_slow_rank]
PHASES += [mismatch_on_nccl, one_has_crashed, half_have_timed_out, each_makes_only_its_own_group]


def diagnosis_seconds(phase: Callable[[int, int], Story], size: int) -> float:
    stories = [phase(rank, size) for rank in range(size)]

    def read_and_diagnose() -> None:
        reader = Reader(job := Job())
        for rank, (records, state) in enumerate(stories):
            places = {
                "RANK": rank,
                "LOCAL_RANK": rank % PER_NODE,
                "LOCAL_WORLD_SIZE": PER_NODE,
                "TORCHELASTIC_RUN_ID": 1,
            }
            header = ProcessRecord(rank + 2, parent=1, environment={name: str(value) for name, value in places.items()})
            process = reader.add(header, f"node{rank // PER_NODE}")
            reader.read(process, [VersionsRecord({}), *records])
            if state:
                state.operations = process.operations
                reader.observe(process, state)
        outcome_of(job, diagnose(job, stall_after_s=1).conclusions)

    gc.collect()  # the job of the round before
    return seconds(read_and_diagnose)


def main() -> None:
    for phase in PHASES:
        narrow, wide = ([diagnosis_seconds(phase, size) for _ in range(3)] for size in (1_024, 4_096))
        name = phase.__name__.replace("_", " ").replace("nccl", "NCCL")
        show(
            f"diagnosis of 4,096 ranks: {name}", spread(wide, " s"), f"{spread(ratios(wide, narrow))} times 1,024 ranks"
        )
