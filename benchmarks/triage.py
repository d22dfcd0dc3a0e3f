"""`devcheck triage` on a long log beside a bare loop over its lines, and on many dumps beside `torchfrtrace`."""

import pickle
import sys
from pathlib import Path

from measuring import interleaved, output, ratios, seconds, show, spread

RANKS, ENTRIES, LOG_MB = 256, 2000, 500
ENDING = '[rank3]: Traceback (most recent call last):\n[rank3]:   File "a.py", line 1, in f\n[rank3]: KeyError: 1\n'


def write_log() -> None:
    lines = (
        f"{step % 8}: [03:{step % 60:02}:05] iteration {step} | loss {1 / step:.6f} | {step * 7 % 997} tokens/s\n"
        for step in range(1, 20_000)
    )
    megabyte = "".join(lines)[: 10**6]
    with open("job.log", "w") as log:
        log.writelines([*[megabyte] * LOG_MB, "\n", ENDING])


def write_dumps() -> None:
    """The last rank has not issued the last collective."""
    Path("dumps").mkdir()
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(RANKS)))}}
    frames = [{"name": f"f{depth}", "filename": "train.py", "line": depth} for depth in range(10)]
    entries = [
        {
            "record_id": at,
            "pg_id": 0,
            "process_group": ("0", "default_pg"),
            "collective_seq_id": at + 1,
            "p2p_seq_id": 0,
            "op_id": at + 1,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": 10**18 + at,
            "is_p2p": False,
            "input_sizes": [[at]],
            "output_sizes": [[at]],
            "input_dtypes": ["Float"],
            "output_dtypes": ["Float"],
            "state": "completed" if at < ENTRIES - 1 else "scheduled",
            "retired": at < ENTRIES - 1,
            "timeout_ms": 600_000,
            "frames": list(frames),
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
        }
        for at in range(ENTRIES)
    ]
    for rank in range(RANKS):
        own = entries[: -1 if rank == RANKS - 1 else None]
        status = {"0": {"last_enqueued_collective": len(own), "last_completed_collective": ENTRIES - 1}}
        dump = {"version": "2.10", "pg_config": config, "pg_status": status, "entries": own}
        Path(f"dumps/rank_{rank}").write_bytes(pickle.dumps(dump, 2))


def main() -> None:
    write_log()
    times = interleaved(
        5,
        ours=lambda: seconds(lambda: output("devcheck", "triage", "job.log")),
        loop=lambda: seconds(lambda: output(sys.executable, "-c", "for line in open('job.log'): pass")),
    )
    beside = f"{spread(ratios(times['ours'], times['loop']))} times a bare loop over its lines"
    show(f"`triage` of a {LOG_MB} MB log", spread(times["ours"], " s"), beside)
    write_dumps()
    times = interleaved(
        2,
        ours=lambda: seconds(lambda: output("devcheck", "triage", "dumps")),
        peer=lambda: seconds(lambda: output("torchfrtrace", "--prefix", "rank_", "dumps")),
    )
    beside = f"{spread(ratios(times['peer'], times['ours']))} times faster than `torchfrtrace`"
    show(f"`triage` of {RANKS} dumps of {ENTRIES:,} entries", spread(times["ours"], " s"), beside)
