"""Files and results that are used too early, and correct programs that look like that."""

import textwrap

import pytest
from overlaps import CHANGES_EARLY, CHANGES_IN_TIME
from programs import Program, check, run_table

RACE, UNWAITED = "file-race", "unwaited-result"
FILES = """
import fcntl, json, pathlib, pickle, numpy as np
def write(name, text="text"):
    pathlib.Path(name).write_text(text)
def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
RESULTS = "x, other = torch.ones(4).cuda(), torch.ones(8).cuda()\n"


def files(body, *expected, **options):
    return Program(FILES + textwrap.dedent(body) + "\ndist.barrier()", *expected, **options)


def results(body, *expected):
    return Program(RESULTS + textwrap.dedent(body) + "\ntorch.cuda.synchronize()", *expected, backend="nccl", gpus=True)


PROGRAMS = {
    "all-save-arrays": files(
        "np.save('scores', np.ones(3))  # <-", RACE, "scores.npy with nothing to order them", ranks=3
    ),
    "one-temporary-name": files(
        """
        time.sleep(0.3 * rank)
        with open("state.tmp", "w") as file:  # <-
            json.dump([rank], file)
        os.replace("state.tmp", "state.json")
        """,
        RACE,
    ),
    "sleeps-before-reading": files(
        """
        if rank == 0:
            torch.save([1], "best.pt")
        time.sleep(0.5)
        torch.load("best.pt")  # <-
        """,
        RACE,
        "best.pt, which rank 0 writes",
    ),
    "polls-for-the-file-itself": files(
        "if rank == 0:\n    write('words')\nuntil('words'), open('words').read()  # <-", RACE
    ),
    "rewrites-what-is-still-read": files(
        """
        for epoch in range(2):
            if rank == 0:
                time.sleep(0.3), write("epoch")
            dist.barrier()
            open("epoch").read()  # <-
        """,
        RACE,
    ),
    "ordered-only-for-other-ranks": files(
        """
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 0:
            write("words")
        if rank < 2:
            dist.barrier(pair)
        time.sleep(0.5), open("words").read()  # <-
        """,
        RACE,
        "rank 2 reads",
        ranks=3,
    ),
    "checks-and-makes": files(
        "time.sleep(0.3 * rank)\nif not os.path.isdir('logs'):\n    os.makedirs('logs')  # <-", RACE, "exist_ok"
    ),
    "checks-and-only-one-makes": files(
        "time.sleep(0.3 * rank)\nif not os.path.exists('logs') and rank == 0:\n    os.mkdir('logs')"
    ),
    "checks-makes-and-catches": files(
        """
        if not pathlib.Path("logs").exists():
            try:
                pathlib.Path("logs").mkdir()
            except FileExistsError:
                pass
        """
    ),
    "takes-turns": files("for turn in range(size):\n    rank == turn and write('shared')\n    dist.barrier()", ranks=3),
    "passes-a-token": files(
        """
        rank and dist.recv(torch.ones(1), rank - 1)
        write("shared")
        rank < size - 1 and dist.send(torch.ones(1), rank + 1)
        """,
        ranks=3,
    ),
    "broadcasts-after-writing": files(
        "rank or write('words')\ndist.broadcast_object_list([rank], 0)\nopen('words').read()"
    ),
    "waits-for-a-marker": files(
        "if rank == 0:\n    write('words'), write('done', '')\nuntil('done'), open('done').read(), open('words').read()"
    ),
    "waits-in-a-store": files(
        """
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            write("words"), store.set("written", "")
        store.wait(["written"]), open("words").read()
        """
    ),
    "locks": files(
        "from filelock import FileLock\nwith FileLock('words.lock'):\n    dist.get_rank(), write('words', str(rank))"
    ),
    "appends-and-discards": files("print(rank, file=open('log', 'a')), print(rank, file=open(os.devnull, 'w'))"),
    "orders-long-before-the-end": files(
        "rank or write('words')\ndist.barrier(), open('words').read(), [dist.barrier() for _ in range(3000)]"
    ),
    "open-is-still-open": files(
        """
        import io
        class Reader:
            opener = open
        assert Reader().opener(__file__).name == __file__ and pickle.loads(pickle.dumps(open)) is open is io.open
        """
    ),
    "changes-before-waiting-on-gloo": Program(CHANGES_EARLY, UNWAITED, "before the tensor is used"),
    "changes-only-what-is-free-on-gloo": Program(CHANGES_IN_TIME),
    "reads-before-waiting": results(
        "work = dist.all_reduce(x, async_op=True)\nx[1].item()  # <-\nwork.wait()", UNWAITED, "read a tensor"
    ),
    "reuses-what-it-sends": results(
        """
        exchange = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, other[:4], 1 - rank)]
        works = dist.batch_isend_irecv(exchange)
        x.zero_()  # <-
        [work.wait() for work in works]
        """,
        UNWAITED,
        "change a tensor before the `wait()` of its asynchronous `send()`",
    ),
    "waits-only-for-the-first": results(
        "works = [dist.all_reduce(each, async_op=True) for each in (x, other)]\nworks[0].wait()\nother.tolist()  # <-",
        UNWAITED,
    ),
    "waits-on-another-group": results(
        "group = dist.new_group()\ndist.all_reduce(x, async_op=True), dist.barrier(group)\nprint(x)  # <-", UNWAITED
    ),
    "reads-a-pinned-copy": results(
        "host = torch.empty(4, pin_memory=True)\nhost.copy_(x, non_blocking=True), x.sin()\nhost.sum()  # <-",
        UNWAITED,
        "`non_blocking`",
    ),
    "overlaps-rightly": results(
        """
        work = dist.all_gather_into_tensor(other, x, async_op=True)
        x + 1, other.view(2, 4)[0].shape, torch.zeros_like(other), other.new_ones(1)
        work.wait()
        work = dist.all_reduce(other[:4], async_op=True)
        other[4:] += 1
        later = dist.all_reduce(other[:4], async_op=True)
        later.wait(), other.sum()
        work = dist.broadcast(x, 0, async_op=True)
        rank or x.sum()
        dist.barrier(), x.sum()
        """
    ),
    "learns-of-completion-in-other-ways": results(
        """
        dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0].div_(2)).wait()
        work = dist.all_reduce(x, async_op=True)
        while not work.is_completed():
            pass
        x.sum(), dist.all_reduce(x, async_op=True), torch.cuda.synchronize(), x.sum()
        """
    ),
    "copies-that-are-complete": results(
        """
        for wait in (x.sum().item, x.nonzero, x.cpu, torch.cuda.current_stream().synchronize, lambda: x[x > 0],
                     lambda: torch.tensor(1, device="cuda"), lambda: print(x)):
            host = x.to("cpu", non_blocking=True)
            host.to("cuda", non_blocking=True), wait(), host.numpy()
        torch.empty(4).copy_(x, non_blocking=True).sum()
        """
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_race_is_found_on_a_lucky_run_and_an_ordered_use_is_not(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
