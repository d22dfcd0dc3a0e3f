"""`devcheck triage`, on what torch writes on gloo and on made-up lines in its formats."""

import contextlib
import gzip
import json
import os
import pickle
import random
import textwrap
from pathlib import Path

import pytest
from dead_jobs import die, triage, verdict
from support import devcheck

from devcheck.errors import DevcheckError
from devcheck.sources.remains.inputs import read_remains
from devcheck.workflows.triaging.verdict import outcome_of


def test_a_crash_on_gloo_is_told_from_its_fallout_however_the_log_was_saved():
    die("if rank == 1:\n    {}['secret']  # <-\ndist.barrier()")
    triage("job.log").assert_blames("rank-crash", os.path.abspath("train.py"))
    lines = Path("job.log").read_text().splitlines()
    noise = "".join(f"step {step} loss 0.5\n" for step in range(100_000))
    saved = {
        "far down.log": (noise + "\n".join(lines) + "\n" + noise).encode(),
        "pasted é.log": "\ufeff".encode()
        + "".join(f"\x1b[31m2027-01-02 03:04:05 7: {each}\x1b[0m\r\n" for each in lines).encode(),
        "wrapped.log": "".join(
            f"{each[at : at + 70]:70}\n" for each in lines for at in range(0, len(each), 70)
        ).encode(),
        "windows.log": "\r\n".join(lines).encode("utf-16"),
        "cut.log.gz": gzip.compress(("\n".join(lines) + noise).encode())[:-2000],
    }
    for name, content in saved.items():
        Path(name).write_bytes(content)
        assert found(name) == [("rank-crash", [1])], name
    assert verdict("-", input="\n".join(lines)) == [("rank-crash", [1])]
    assert "raised KeyError" in devcheck("report", "--format", "html").stdout


def test_a_mismatch_that_torch_detects_on_gloo():
    die("dist.all_reduce(ones(5 if rank == 2 else 4))", TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert verdict("job.log") in ([("collective-mismatch", [2])], [("collective-mismatch", [])])  # one may not print


def found(*paths):
    return [(each.code, each.blamed) for each in outcome_of(read_remains(list(map(Path, paths)))).findings]


def timeout(rank, operation="ALLREDUCE", count=8):
    work = f"WorkNCCL(SeqNum=7, OpType={operation}, NumelIn={count}, NumelOut={count}, Timeout(ms)=600000)"
    head = f"[rank{rank}]:[E102 03:04:05.6 ProcessGroupNCCL.cpp:1]"
    return (
        f"{head} [Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 600001 milliseconds\n"
        f"{head} [PG ID 0 PG GUID 0(default_pg) Rank {rank}] last enqueued work: 7, last completed work: 6\n"
    )


def crash(prefix, error="KeyError: 'a'"):
    return textwrap.indent(
        f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n{error}\n', prefix
    )


SIZE, THREE = "world_size=4\n", timeout(0) + timeout(1) + timeout(3)
FAILED = "E0102 api.py:1] failed (exitcode: 1) local_rank: 0 (pid: 5) of binary: python\n"
ENDED = "W0102 api.py:1] Sending process 6 closing signal SIGTERM\n" * 3 + FAILED.replace(": 1)", ": -6)")
ON = "step 1 loss 0.5\n" * 100
FINGERPRINTS = "RuntimeError: Detected mismatch between collectives on ranks. " + ", but ".join(
    f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=4, OpType=ALLREDUCE, TensorShape={shape}"
    for rank, shape in ((1, [6]), (0, [2, 3]))
)
UNKNOWN = [("collective-timeout", [])]
LOGS = {
    "absent from a whole log": (SIZE + THREE + ENDED, [("collective-timeout", [2])]),
    "silent in a cut log": (SIZE + THREE, UNKNOWN),
    "silent in a world of unknown size": (THREE + ENDED, UNKNOWN),
    "a lone timeout": (SIZE + timeout(0) + ENDED, UNKNOWN),
    "all there": (SIZE + THREE + timeout(2), [("transport-failure", [])]),
    "all of one node there": ("world_size=8\n" + THREE + timeout(2) + ENDED, UNKNOWN),
    "one against one": (timeout(0) + timeout(1, "BROADCAST"), [("collective-mismatch", [])]),
    "sizes that may differ": (timeout(0, "ALLTOALL_BASE") + timeout(1, "ALLTOALL_BASE", 9), UNKNOWN),
    "a message with a collective's number": (timeout(0) + timeout(1, "SEND") + timeout(2, "COALESCED"), UNKNOWN),
    "shapes that only torch's check refuses": (crash("[rank1]: ", FINGERPRINTS), [("rank-crash", [1])]),
    "a handled error": (ON + crash("") + ON, []),
    "a handled error near the end": (ON + crash("") + ON[: len(ON) // 5], []),
    "a logged error": (crash("[rank1]:W0102 03:04:05.6 7 torch/_dynamo/a.py:1] ") + ON, []),
    "an error after the time limit": ("slurmstepd: *** JOB 1 ON a CANCELLED AT 03:04 ***\n" + crash("[rank1]: "), []),
    "a death long before the timeouts": (
        "launch.py] exits with return code = -11\n" + ON + THREE,
        [("rank-crash", [])],
    ),
    "an error that a library handles, at the very end": (ON + crash("").replace("a.py", "/lib/python3.12/a.py"), []),
    "an error in a box": (
        "╭── Traceback (most recent call last) ──╮\n│ a.py:1 in f   │\n╰──╯\nKeyError: 1\n",
        [("rank-crash", [])],
    ),
    "a long message under Hydra": ("Error executing job with overrides: []\n" + crash("") + ON, [("rank-crash", [])]),
    "Ray's word of a rank that timed out": (timeout(0) + crash("", "ray.exceptions.ActorDiedError: it died"), UNKNOWN),
    "two ranks that exit alike": (
        FAILED
        + "Failures:\n"
        + "".join(f"rank  : {at} (local_rank: {at})\nexitcode  : 16 (pid: 9)\n" for at in (6, 1)),
        [("rank-crash", [1, 6])],
    ),
    "an error at exit": (ON + "Exception ignored in: <function f>\n" + crash(""), []),
    "a restart that succeeds": (crash("[rank0]: ") + FAILED + ON, []),
    "a restart that fails": (crash("[rank0]: ") + FAILED + ON + SIZE + THREE + ENDED, [("collective-timeout", [2])]),
    "the program's own connection": (
        crash("[rank1]: ", "ConnectionResetError: Connection reset by peer"),
        [("rank-crash", [1])],
    ),
    "only a lost peer": (crash("[rank1]: ", "RuntimeError: Connection closed by peer"), []),
    "a misplaced tensor": (
        crash("[rank1]: ", "RuntimeError: Expected all tensors to be on the same device"),
        [("device-mismatch", [1])],
    ),
    "spawned": ("-- Process 3 terminated with the following error:\n" + crash(""), [("rank-crash", [3])]),
}


@pytest.mark.parametrize("name", LOGS)
def test_only_what_a_log_supports_is_claimed(name):
    Path("job.log").write_text(LOGS[name][0])
    assert found("job.log") == LOGS[name][1]


@pytest.mark.parametrize(
    "text",
    [
        crash("", "RendezvousConnectionError: no store").replace("a.py", "torch/distributed/launcher/api.py"),
        crash("").replace("in f", "in <module>") + ON[: len(ON) // 5],
    ],
    ids=["a launcher's own", "one that reached the top"],
)
def test_an_error_that_may_have_ended_the_job_keeps_it_from_being_called_clean(text):
    Path("job.log").write_text(text)
    outcome = outcome_of(read_remains([Path("job.log")]))
    assert not outcome.findings and "may have ended the job" in outcome.gaps[0]


def write_dumps(*courses, dumps=pickle.dumps):
    """For each rank its operations as (group, name), of which only the first has completed."""
    Path("dumps").mkdir()
    for rank, course in enumerate(courses):
        entries = [
            {
                "process_group": [group, ""],
                "profiling_name": f"nccl:{name}",
                "collective_seq_id": [each for each, _ in course[: at + 1]].count(group),
                "state": "scheduled" if at else "completed",
            }
            for at, (group, name) in enumerate(course)
        ]
        groups = {name: {"ranks": str(list(range(len(courses))))} for name in "01"}
        Path(f"dumps/rank_{rank}").write_bytes(dumps({"version": "2.10", "entries": entries, "pg_config": groups}))


A, B = ("0", "all_reduce"), ("1", "all_reduce")


@pytest.mark.parametrize(
    "courses, expected",
    [
        ([[A], [A]], []),
        ([[A, A], [A], [A, A]], [("collective-timeout", [1])]),
        ([[A, A], [A, ("0", "broadcast")], [A, A]], [("collective-mismatch", [1])]),
        ([[A, A, B], [A, B, A]], [("deadlock", [])]),
        ([[A, A], [A, A]], [("transport-failure", [])]),
        ([[A, ("0", "send 0->1")], [A, ("0", "send 1->0")]], [("deadlock", [])]),
        ([[A, ("0", "send 0->1")], [A, ("0", "recv 1<-0")]], [("transport-failure", [])]),
        ([[A, ("0", "recv 0<-1")], [A, ("0", "recv 1<-2")], [A]], [("collective-timeout", [2])]),
        ([[A, ("0", "recv 0<-1")], [A, ("0", "send 1->2")], [A, ("0", "recv 2<-1")]], [("transport-failure", [])]),
        ([[A, ("0", "all_reduce_barrier")], [A, ("0", "_all_gather_base")]], [("collective-mismatch", [])]),
    ],
)
@pytest.mark.parametrize("dumps", [pickle.dumps, lambda content: json.dumps(content).encode()], ids=["pickle", "json"])
def test_waits_are_followed_through_dumps(courses, expected, dumps):
    write_dumps(*courses, dumps=dumps)
    assert found("dumps") == expected


def test_a_cycle_is_not_claimed_while_a_member_is_unaccounted_for():
    write_dumps(*[[A, A, B], [A, B, A]] * 4)
    for rank in range(4, 8):
        os.remove(f"dumps/rank_{rank}")
    assert found("dumps") == UNKNOWN


def test_bad_input_runs_nothing_and_gets_a_clear_message():
    bad = {
        "rank_0": (b"\x80\x02cos\nmkdir\n(S'ran'\ntR.", "only plain data"),
        "rank_1": (b"", "empty"),
        "rank_2": (b'{"pg_config":' + b"[" * 100_000, "damaged"),
        "photo": (random.Random(0).randbytes(9999), "neither"),
        "poem": (b"Roses are red\n", "neither"),
        "bomb.gz": (gzip.compress(b"a" * (1 << 24), 9) * 17, "expands"),
    }
    for name, (content, word) in bad.items():
        Path(name).write_bytes(content)
        done = devcheck("triage", name)
        assert done.status == 2 and word in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert sorted(os.listdir()) == sorted(bad)


def test_damaged_input_never_breaks_a_parser():
    write_dumps([A, A], [A], [A, B])
    chance, log = random.Random(0), "".join(text for text, _ in LOGS.values()).replace(ON, "").encode()
    originals, read = {Path("job.log"): log, **{each: each.read_bytes() for each in Path("dumps").iterdir()}}, 0
    for _ in range(300):
        for path, content in originals.items():
            for _ in range(chance.randrange(4)):
                at, start = chance.randrange(len(content)), chance.randrange(len(content))
                content = content[:at] + content[start : start + chance.randrange(80)] + content[at + 1 :] + b" "
            path.write_bytes(content)
        with contextlib.suppress(DevcheckError):
            read += outcome_of(read_remains([Path()])).ranks > 0
    assert read > 200
