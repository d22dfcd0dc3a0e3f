"""Stopping a stuck job loses nothing that it would have saved by itself."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import GATE, Running, forking_script, open_gate, script, watch

HANG = "\nif rank < 2:\n    dist.recv(torch.ones(1), 1 - rank)  # <-\n"
SLOW_WRITE = """
def save():
    with open("weights", "w") as file:
        print("first half", file=file, flush=True)
        gate("go")
        print("second half", file=file)
"""


def stuck(body, ranks=2):
    return "python", forking_script(GATE + SLOW_WRITE + textwrap.dedent(body) + HANG, ranks)


@pytest.mark.parametrize(
    ("way_out", "says"),
    [
        ("threading.Thread(target=gate, args=('never',), name='uploader').start()", "another thread, uploader"),
        ("threading.Thread(target=lambda: all(iter(lambda: 1, 0))).start()", "another thread"),
        ("signal.alarm(600)", "has set an alarm"),
        ("dist.distributed_c10d._set_pg_timeout(timedelta(minutes=20))", "a timeout of 1200 s"),
    ],
)
def test_stop_after_ends_a_standstill_that_has_a_way_out(way_out, says):
    done = watch(*stuck(way_out), options=["--stop-after", "2.5"])
    done.assert_blames("deadlock")
    assert done.status == 1 and "ended the stuck job's ranks" in done.stderr  # their parent joins them
    assert "lets the job run on, because" in done.stderr and says in done.findings[0]["notes"][-1]


def test_stop_after_leaves_a_slow_rank_alone():
    job = forking_script("time.sleep(1.5 * rank)\ndist.barrier()")
    watch("python", job, options=["--stop-after", "0"]).assert_clean()


@pytest.mark.parametrize(
    ("writer", "ranks", "options"),
    [
        ("if rank == 0:\n    threading.Thread(target=save).start()", 2, ["--stop-after", "0"]),
        ("if rank == 2:\n    save()", 3, []),
        ("if rank == 0 and os.fork() == 0:\n    os._exit(save() or 0)", 2, []),
    ],
    ids=["a thread", "a rank that is not stuck", "a child"],
)
def test_a_file_that_is_being_written_gets_the_grace(writer, ranks, options):
    running = Running.watch(*stuck(writer, ranks), options=options)
    running.until("stopping waits for that")
    assert "error[deadlock]" in running.output
    open_gate("go")
    done = running.finish()
    assert (done.status, done.codes) == (1, ["deadlock"])
    assert Path("weights").read_text() == "first half\nsecond half\n"


def test_a_rank_that_is_not_stuck_may_go_on_to_save():
    running = Running.watch(*stuck("if rank == 2:\n    gate('go')\n    save()", 3))
    running.until("rank 2 is not stuck")
    open_gate("go")
    assert running.finish().codes == ["deadlock"] and Path("weights").read_text().endswith("second half\n")


def test_work_that_never_ends_gets_no_more_than_the_grace():
    endless = "if rank == 2:\n    file = open('log', 'w')\n    while True:\n        print(file=file, flush=True)"
    done = watch(*stuck(endless + "; time.sleep(0.01)", 3), options=["--grace", "1"])
    assert (done.codes, done.status) == (["deadlock"], 1) and "ended the stuck job's ranks" in done.stderr


def test_what_a_stuck_rank_has_buffered_reaches_its_file_and_its_logs_hold_nothing_up():
    _, job = stuck("log = open(f'loss-{rank}.csv', 'w')\nlog.write('0.25')\nprint('a line', flush=True)")
    done = watch("sh", "-c", f"python {job} | tee output.txt")
    assert done.codes == ["deadlock"] and "stopping waits" not in done.stderr
    assert [Path(f"loss-{rank}.csv").read_text() for rank in (0, 1)] == ["0.25"] * 2


def test_what_a_stuck_ranks_logging_handler_holds_reaches_its_file_however_long_that_takes_to_find():
    holding = """
        sys.addaudithook(lambda event, _: time.sleep(2) if event == "gc.get_objects" else None)  # as a large heap does
        import logging.handlers
        logging.root.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler(f"log-{rank}")))
        logging.warning("held")
    """
    assert watch(*stuck(holding)).codes == ["deadlock"]
    assert [Path(f"log-{rank}").read_text() for rank in (0, 1)] == ["held\n"] * 2


def test_a_stuck_ranks_child_gets_one_sigterm_and_time_to_act_on_it():
    child = "trap 'echo TERM >> heard; sleep 0.5; touch uploaded; exit' TERM; touch ready; while :; do sleep 0.05; done"
    starting = (
        f"import subprocess\nif rank == 0:\n    subprocess.Popen(['sh', '-c', {child!r}], start_new_session=True)"
    )
    assert watch(*stuck(starting + "\ngate('ready')")).codes == ["deadlock"]
    assert Path("heard").read_text() == "TERM\n" and Path("uploaded").exists()


def test_no_shared_memory_is_left():
    done = watch(
        *stuck("""
        import mmap
        from multiprocessing import get_context, shared_memory
        torch.multiprocessing.set_sharing_strategy("file_system")
        held = [torch.ones(9).share_memory_(), shared_memory.SharedMemory(create=True, size=9)]
        with open(f"/dev/shm/nccl-test{os.getpid()}", "w+b") as file:
            file.truncate(9)
            held.append(mmap.mmap(file.fileno(), 9))
        names = [held[0].untyped_storage()._share_filename_cpu_()[1].decode(), held[1].name, file.name]
        held[0].untyped_storage()._shared_decref()
        os.write(1, "".join(f"/dev/shm/{os.path.basename(name)}\\n" for name in names).encode())
        """)
    )
    made = done.stdout.split()
    assert done.codes == ["deadlock"] and len(made) == 6 and not [path for path in made if os.path.exists(path)]


def test_a_parent_that_waits_with_a_timeout_may_try_again():
    forking_script("if sys.argv[1] == 'first':\n    dist.recv(torch.ones(1), 1 - rank)")
    Path("parent.py").write_text(
        textwrap.dedent("""
        import os, signal, subprocess, sys
        first = subprocess.Popen([sys.executable, "train.py", "first"], start_new_session=True)
        while not os.path.exists("go"):
            try:
                first.wait(0.1)
            except subprocess.TimeoutExpired:
                pass
        os.killpg(first.pid, signal.SIGTERM)
        first.wait()
        subprocess.run([sys.executable, "train.py", "second"], check=True)
        print("second attempt done")
        """)
    )
    running = Running.watch("python", "parent.py")
    running.until("waits for it with a timeout of 0.1 s")
    open_gate("go")
    done = running.finish()
    assert "second attempt done" in done.stdout and done.document["stopped"] == ""


def test_an_interrupt_shows_where_each_rank_was():
    forking_script(GATE + "time.sleep(1.2)\nprint('ready', flush=True)\ngate('never')")
    running = Running.watch("python", "train.py")
    running.until("ready", 2)
    os.killpg(running.process.pid, signal.SIGINT)
    done = running.finish()
    assert (done.status, done.codes) == (130, []) and "where the ranks were" in done.stderr
    assert [rank for site in done.document["stacks"] for rank in site["ranks"] if site["file"] == "train.py"] == [0, 1]
    assert "Stack of rank" in subprocess.check_output(["devcheck", "report"], text=True)


@pytest.mark.parametrize("waiting", ["gate('go')", "os.read(os.open('pipe', os.O_RDWR), 1)"])
def test_a_job_that_stands_still_outside_any_collective_gets_a_note(waiting):
    os.mkfifo("pipe")
    forking_script(GATE + waiting + "\ndist.barrier()")
    running = Running.watch("python", "train.py", options=["--stall-after", "1.5", "--strict"])
    running.until("  help:")
    assert "note[stall]: ranks 0-1 have stood still" in running.output and "train.py:" in running.output
    with open(os.open("pipe", os.O_RDWR), "w") as pipe:
        print("go", file=pipe, flush=True)
        open_gate("go")
        running.finish().assert_clean()


def test_a_job_that_computes_or_steps_without_collectives_gets_none():
    script("""
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        optimizer, started = torch.optim.SGD(nn.Linear(1, 1).parameters()), time.monotonic()
        while time.monotonic() < started + 3: pass
        while time.monotonic() < started + 6: optimizer.step(), time.sleep(0.2)
    """)
    done = watch(sys.executable, "train.py", options=["--stall-after", "1.5"])
    # On a busy machine an import may hold the GIL for that long, and a note on that line is true.
    assert done.status == 0 and "while time" not in done.stderr, done.stderr
