from pathlib import Path

import pytest
from support import Running, forking_script, script, torchrun, watch


@pytest.mark.parametrize(
    ("death", "says"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
        ("resource.setrlimit(resource.RLIMIT_AS, (1 << 34, 1 << 34)); torch.ones(1 << 35)", "can't allocate memory"),
    ],
)
def test_a_rank_that_is_killed_or_runs_out_of_memory_is_the_cause(death, says):
    script(f"""
        import resource
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            {death}
        dist.all_reduce(torch.ones(1))
    """)
    done = watch(*torchrun(3), "train.py")
    assert done.codes == ["rank-crash"] and says in done.findings[0]["summary"], done.stderr
    assert done.findings[0]["sites"][0]["ranks"] == [1]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_group_may_be_destroyed_and_made_again(hangs):
    forking_script(f"""
        for round in range(3):
            dist.all_reduce(torch.ones(round + 1), group=dist.new_group())
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", f"file://{{os.getcwd()}}/again-{{round}}", rank=rank, world_size=2)
        if {hangs} and rank == 0:
            dist.all_reduce(torch.ones(1))  # <-
        dist.barrier()
    """)
    done = watch("python", "train.py")
    done.assert_blames("missing-collective") if hangs else done.assert_clean()


def test_a_rank_at_a_debugger_prompt_is_left_alone():
    script("""
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        if rank == 0:
            breakpoint()
        dist.barrier()
        dist.destroy_process_group()
    """)
    running = Running.watch("python", "train.py", options=["--stall-after", "1"])
    running.until("note[stall]")
    running.process.stdin.write("continue\n")
    running.finish().assert_clean()


@pytest.mark.parametrize(
    ("line", "status", "codes"), [("pass", 0, []), ("assert False", 1, []), ("run(1)", 1, ["deadlock"])]
)
def test_pytest_may_be_the_command(line, status, codes):
    Path("pytest.ini").touch()
    script(
        f"""
        def work(rank, hangs):
            dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store-{{hangs}}", rank=rank, world_size=2)
            dist.recv(torch.ones(1), 1 - rank) if hangs else dist.barrier()
        def run(hangs):
            torch.multiprocessing.start_processes(work, (hangs,), 2, start_method="fork")
        def test_first():
            run(0)
        def test_second():
            {line}
        """,
        "test_mine.py",
    )
    done = watch("pytest", "-q", "test_mine.py")
    assert (done.status, done.codes) == (status, codes), done.stderr
