import os
import signal
import stat
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest
from support import GATE, Running, forking_script, open_gate, script, torchrun, watch

SAVING = """
def save(number, frame):
    with open(f"signals-{rank}", "a") as file:
        file.write(signal.Signals(number).name)
    asked.append(number)
asked = []
signal.signal(signal.SIGINT, save), signal.signal(signal.SIGTERM, save)
os.write(1, b"ready\\n")
while not asked:
    time.sleep(0.01)
time.sleep(0.5)  # room for a second signal, which must not come
open(f"saved-{rank}", "w").close()
"""


def gated(body, ranks=2):
    return forking_script(GATE + textwrap.dedent(body), ranks)


def saving_job(launcher):
    if launcher == "fork":
        return ["python", forking_script(SAVING)]
    if launcher == "torchrun":
        return [*torchrun(), script("dist.init_process_group('gloo')\nrank = dist.get_rank()\n" + SAVING)]
    main = "def main(rank):\n" + textwrap.indent(SAVING, "    ")
    spawn = "if __name__ == '__main__':\n    torch.multiprocessing.spawn(main, nprocs=2)\n"
    return ["sh", "-c", f"python {script(main + spawn)}; touch went-on"]


@pytest.mark.parametrize(
    ("launcher", "send", "number", "status"),
    [
        ("fork", os.killpg, signal.SIGINT, 130),
        ("fork", os.kill, signal.SIGINT, 130),
        ("torchrun", os.killpg, signal.SIGINT, 130),
        ("torchrun", os.kill, signal.SIGTERM, 143),
        ("spawn", os.kill, signal.SIGTERM, 143),
    ],
)
def test_a_signal_reaches_each_rank_once_and_it_may_save(launcher, send, number, status):
    running = Running.watch(*saving_job(launcher))
    running.until("ready", 2)
    send(running.process.pid, number)
    done = running.finish()
    assert (done.status, done.codes) == (status, [])
    assert [Path(f"signals-{rank}").read_text() for rank in (0, 1)] == [number.name] * 2
    assert Path("saved-0").exists() and Path("saved-1").exists() and not Path("went-on").exists()


def test_a_timeout_ends_even_escaped_processes_that_ignore_signals_and_no_others():
    stubborn = "trap '' TERM; (setsid sleep 600 &); sleep 600"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        done = watch("sh", "-c", stubborn, options=["--timeout", "0.5", "--grace", "0.2"])
        assert bystander.poll() is None
    assert (done.status, done.codes, done.findings[0]["severity"]) == (1, ["stall"], "error")


def test_a_second_interrupt_does_not_wait_for_the_grace():
    running = Running.watch(
        "sh", "-c", "trap 'echo asked' INT; echo ready; while :; do sleep 0.05; done", options=["--grace", "600"]
    )
    running.until("ready")
    running.process.send_signal(signal.SIGINT)
    running.until("asked")
    running.process.send_signal(signal.SIGINT)
    assert running.finish().status == 130


def test_a_slow_rank_gets_a_note_with_folded_stacks_that_is_then_withdrawn():
    gated("if rank == 1:\n    gate('go')\ndist.barrier()", ranks=4)
    running = Running.watch("python", "train.py", options=["--stall-after", "1.5", "--strict"])
    running.until("  help:")
    assert "note[stall]: rank" in running.output and "in `barrier()` for rank 1" in running.output
    assert "in gate" in running.output and "ranks 0, 2-3" in running.output
    open_gate("go")
    done = running.finish()
    done.assert_clean()
    assert "withdrawn" in done.stderr


@pytest.mark.parametrize(
    ("store", "size", "advice"),
    [("store", 3, "has not started rank 2 of `world_size=3`"), ("store-{rank}", 2, "the same meeting place")],
)
def test_a_rank_that_another_command_might_start_is_named_in_a_note(store, size, advice):
    script(f"""
        def join(rank):
            dist.init_process_group("gloo", f"file://{{os.getcwd()}}/{store}", rank=rank, world_size={size})
        torch.multiprocessing.start_processes(join, nprocs=2, start_method="fork")
    """)
    running = Running.watch("python", "train.py", options=["--stall-after", "2", "--grace", "0"])
    assert advice in running.until("  help:") and "note[stall]" in running.output
    running.process.terminate()
    assert running.finish().codes == ["stall"]


def test_a_worker_that_is_stuck_in_importing_the_script_again_is_named_in_a_note():
    script("""
        is_worker = __name__ != "__main__"
        dist.init_process_group("gloo", f"file://{os.getcwd()}/{is_worker}", rank=0, world_size=1 + is_worker)
        list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="spawn"))
    """)
    running = Running.watch("python", "train.py", options=["--stall-after", "2", "--grace", "0"])
    running.until("a worker has imported your script again")
    running.process.terminate()
    assert running.finish().codes == ["stall"]


@pytest.mark.parametrize("pause", ["os.kill(os.getpid(), signal.SIGSTOP)", "ctypes.PyDLL(None).read(pipe, b' ', 1)"])
def test_a_rank_that_is_stopped_or_holds_the_gil_is_no_error(pause):
    os.mkfifo("pipe")
    forking_script(f"""
        import ctypes
        pipe = os.open("pipe", os.O_RDWR)
        if rank == 1:
            time.sleep(0.5)
            print("pid", os.getpid(), flush=True)
            {pause}
        dist.barrier()
    """)
    running = Running.watch("python", "train.py", options=["--stall-after", "6"])
    paused = int(running.until("pid").split()[-1])
    running.until("it is stopped, or holds the GIL")
    os.kill(paused, signal.SIGCONT)
    Path("pipe").write_text("x")
    running.finish().assert_clean()


def test_a_wait_that_a_thread_may_undo_is_reported_and_the_job_runs_on():
    gated("""
        other = dist.new_group()
        if rank == 0:
            threading.Thread(target=lambda: (gate("go"), dist.barrier(other))).start()
        else:
            dist.barrier(other)
        dist.barrier()
    """)
    running = Running.watch("python", "train.py")
    running.until("lets the job run on, because rank 0 has another thread")
    open_gate("go")
    done = running.finish()
    done.assert_clean()
    assert "withdrawn" in done.stderr


def test_a_crash_that_a_restart_cures_is_withdrawn():
    script("""
        attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2)
        assert attempt == "1" or dist.get_rank() == 0
        dist.barrier()
        dist.destroy_process_group()
    """)
    watch(*torchrun(2, "--max-restarts", "1"), "train.py").assert_clean()


def test_a_stuck_job_is_ended_without_the_healthy_one_beside_it():
    forking_script(GATE + "dist.barrier()\nopen('started', 'w')\ngate('go')\nprint('healthy done')", name="healthy.py")
    gated("gate('started')\ndist.recv(torch.ones(1), 1 - rank)  # <-")
    running = Running.watch("sh", "-c", "python healthy.py & python train.py; touch go; wait")
    done = running.finish()
    done.assert_blames("deadlock")
    assert done.codes == ["deadlock"] and done.stdout.count("healthy done") == 2


def test_an_ignored_finding_neither_shows_nor_fails():
    forking_script("dist.all_reduce(torch.ones(2, dtype=[torch.int32, torch.float32][rank]))")
    watch("python", "train.py", options=["--ignore", "collective-mismatch"]).assert_clean()


def test_what_a_stuck_rank_printed_is_not_lost():
    forking_script("print('before the hang')\ndist.recv(torch.ones(1), 1 - rank)")
    assert watch("python", "train.py").stdout == "before the hang\n" * 2


def test_a_users_job_runs_on_when_devcheck_is_killed():
    gated("print('ready', flush=True)\ngate('go')\ndist.barrier()\nprint('finished')")
    running = Running.watch("python", "train.py")
    running.until("ready", 2)
    running.process.kill()
    running.process.wait()
    open_gate("go")
    assert running.finish().stdout.count("finished") == 2


def test_a_scenario_dies_when_devcheck_is_killed(tmp_path):
    os.mkfifo("ready")
    script(f"open({str(tmp_path / 'ready')!r}, 'w').close()\ntime.sleep(600)", "own/buggy.py")
    Path("own/scenario.toml").write_text('summary = "sleeps"\nfinding = "stall"')
    running = Running("run", "own")
    Path("ready").read_text()
    processes = psutil.Process(running.process.pid).children(recursive=True)
    running.process.kill()
    running.finish()
    assert len(processes) >= 2 and not psutil.wait_procs(processes, timeout=30)[1]


def test_the_streams_and_the_status_are_the_commands_own():
    program = "import os, sys, torch; print(input(), os.fstat(1).st_ino == int(sys.argv[1])); sys.exit(7)"
    with open("out", "w") as out:
        command = ["devcheck", "watch", "--", "python", "-c", program, str(os.stat("out").st_ino)]
        assert subprocess.run(command, input=b"typed\n", stdout=out).returncode == 7
    assert Path("out").read_text() == "typed True\n"


def test_the_run_folder_is_private_ignored_by_git_and_keeps_the_traceback():
    watch("python", forking_script("1 / rank"))
    (run,) = Path(".devcheck").glob("*/run.json")
    assert '"format":1' in run.read_text() and "Traceback" in run.read_text()
    assert Path(".devcheck/.gitignore").read_text() == "*\n"
    assert not [path for path in [run.parent, *run.parent.rglob("*")] if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_a_fault_in_the_agent_is_reported_and_spares_the_job():
    forking_script("""
        sys.modules["_devcheck.agent.call_sites.paths"].path_of = None
        total = torch.ones(1)
        dist.all_reduce(total)
        print(total.item())
    """)
    done = watch("python", "train.py")
    assert (done.status, done.stdout, done.codes) == (2, "2.0\n2.0\n", [])
    assert "devcheck's agent failed" in done.stderr


def test_a_fault_in_the_analysis_is_reported_and_spares_the_job():
    broken = "import devcheck.cli, devcheck.supervisor.watchdog as w; w.diagnose = None; devcheck.cli.main()"
    command = ["python", "-c", broken, "watch", "--", "python", forking_script("dist.barrier()\nprint('done')")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "done\ndone\n") and "analysis failed" in done.stderr


def test_records_that_cannot_be_written_prove_nothing():
    forking_script("""
        import resource
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
        for _ in range(5):
            dist.barrier()
        os._exit(0)
    """)
    done = watch("python", "train.py")
    assert (done.status, done.codes) == (2, []) and "is the disk full?" in done.stderr


def test_a_handler_that_raises_inside_the_agent_reaches_the_program():
    forking_script(
        """
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        for _ in range(50):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    dist.all_reduce(torch.ones(1))
            except TimeoutError:
                pass
        """,
        ranks=1,
    )
    watch("python", "train.py").assert_clean()
