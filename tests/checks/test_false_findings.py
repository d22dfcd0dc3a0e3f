"""A finding rests on what the job did, and not on its names, its source text or its own messages."""

import textwrap

import pytest
from hangs import PROGRAMS
from programs import Program, run_table
from support import forking_script, script, torchrun, watch

SPAWNING = """
import torch.multiprocessing as mp
def work(rank, attempt, fails):
    if fails == "before joining" and rank == 1:
        raise MemoryError  # <-
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2)
    dist.barrier()
    if fails and rank == 1:
        raise MemoryError  # <-
    dist.barrier()
def attempt(number, fails):
    mp.start_processes(work, (number, fails), 2, start_method="fork")
def tolerated(number, fails):
    try:
        attempt(number, fails)
    except mp.ProcessRaisedException:
        pass
"""


@pytest.mark.parametrize(
    ("parent", "status"),
    [
        ("tolerated(0, True), attempt(1, False)", 0),
        ("tolerated(0, 'before joining'), attempt(1, False)", 0),
        ("attempt(0, False), tolerated(1, True)", 0),
        ("tolerated(0, True), attempt(1, True)", 1),
        ("tolerated(0, True), sys.exit(1)", 1),
    ],
)
def test_a_crash_that_the_parent_catches_is_no_finding_unless_the_command_fails(parent, status):
    done = watch("python", script(SPAWNING + parent))
    assert (done.status, done.codes) == (status, ["rank-crash"] * status), done.stderr
    assert status or "error[" not in done.stderr
    assert status or "joining" in parent or "went on after this: rank 1 raised MemoryError" in done.stderr


@pytest.mark.parametrize(("second", "codes"), [("train.py False", []), ("other.py False", ["rank-crash"])])
def test_a_shell_that_runs_the_same_script_again_has_retried_and_one_that_runs_another_has_not(second, codes):
    for name in ("train.py", "other.py"):
        script(SPAWNING + "attempt(os.getpid(), sys.argv[1] == 'True')", name)
    assert watch("sh", "-c", f"python train.py True; python {second}").codes == codes


@pytest.mark.parametrize("ending", ["", "raise SystemExit(0)"])
def test_an_exit_that_is_caught_is_none(ending):
    script(f"""
        dist.init_process_group("gloo")
        try:
            try:
                int("auto")
            except ValueError:
                sys.exit(2)
        except SystemExit:
            dist.barrier()
        dist.destroy_process_group()
        {ending}
    """)
    watch(*torchrun(), "train.py").assert_clean()


@pytest.mark.slow
def test_the_same_faults_read_the_same_under_other_names_and_without_their_source(tmp_path):
    names = ["peer-finishes", "peer-goes-on", "subgroup-skipped", "early-return", "operations-in-opposite-arms"]
    names += ["ddp-skipped-backward", "helper-called-by-one-rank", "evaluation-on-one-rank-between-epochs"]
    table = {}
    for name in names:
        body = textwrap.dedent(PROGRAMS[name].body)
        renamed, unread = "who = rank\n" + body.replace("rank", "who"), f"exec(compile({body!r}, 'gone.py', 'exec'))"
        for form, text in enumerate([body, renamed, unread]):
            table[f"{name}-{form}"] = Program(text, ranks=PROGRAMS[name].ranks)
    outcomes = run_table(table, tmp_path)
    for name in names:
        found = [outcomes[f"{name}-{form}"][0]["findings"][0] for form in range(3)]
        read = [(each["code"], each["summary"], each["help"], each["sites"][0]["ranks"]) for each in found]
        assert read[0] == read[1] == read[2] and read[0][0] == PROGRAMS[name].code


def test_a_long_message_leaves_room_for_its_traceback():
    script("def load():\n    raise ValueError('bad row ' + 'word ' * 9000)\nload()")
    done = watch("python", "train.py")
    text = done.document["tracebacks"][0]["text"]
    assert "in load" in text and "ValueError: bad row word" in text and len(text) < 5000


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ("pass", "checked 2 ranks, 1 collective; not checked: steps, replicas and batches, as no model"),
        (
            "model = DDP(nn.Linear(1, 1))\noptimizer = torch.optim.SGD(model.parameters())\n"
            "for step in range(30):\n    model(torch.ones(1) * step * rank).backward(), optimizer.step()",
            "30 steps, 2 replicas, 25 batches; saved in",
        ),
    ],
)
def test_the_last_line_says_what_was_checked(body, ending):
    assert ending in watch("python", forking_script(body)).stderr.splitlines()[-1]
