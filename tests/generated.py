"""Correct programs over ranks and groups, one fault to inject, and a small simulator that knows nothing of devcheck."""

import os
from dataclasses import dataclass, replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

FAULTS = ("drop", "swap", "reshape", "retype", "crash")
COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce", "barrier")


@dataclass(frozen=True)
class Op:
    event: int  # ranks that take part in one event call it from one line
    name: str
    group: int = 0
    other: int = 0  # the root or the peer
    count: int = 0
    dtype: str = "float32"
    delay: int = 0  # how many later operations are issued before this one is waited for
    threaded: bool = False  # a thread makes this call, on a group of its own, while the main thread goes on
    probes: bool = False  # no peer answers it, and the rank catches its short timeout


@dataclass
class Job:
    groups: list[tuple[int, ...]]
    programs: list[list[Op]]
    fault: str = ""
    culprit: int = 0
    events: tuple[int, ...] = ()  # those that the fault touches
    retried: bool = False  # it follows an attempt in which a rank crashed


@st.composite
def jobs(draw):
    ranks = tuple(range(draw(st.integers(2, 4))))
    subgroup = st.sets(st.sampled_from(ranks), min_size=2).map(lambda members: tuple(sorted(members)))
    job = Job([ranks, *draw(st.lists(subgroup, max_size=2))], [[] for _ in ranks])
    # Every rank follows one global order of events, which is what makes the program correct.
    for event in range(draw(st.integers(1, 8))):
        group, name = draw(st.integers(0, len(job.groups) - 1)), draw(st.sampled_from([*COLLECTIVES, "message"] * 2))
        one, two, *_ = draw(st.permutations(job.groups[group]))
        parts = (
            {one: ("send", two), two: ("recv", one)}
            if name == "message"
            else dict.fromkeys(job.groups[group], (name, one))
        )
        for rank, (call, other) in parts.items():
            job.programs[rank].append(
                Op(event, call, group, other, 2 * event + 2, delay=draw(st.sampled_from([0, 0, 1, 3])))
            )
    return job


@st.composite
def resilient_jobs(draw):
    """Correct ones that may stand still for a while: with threads, caught timeouts and an attempt that failed."""
    job = draw(jobs())
    job.retried = draw(st.booleans())
    events = 1 + max(op.event for program in job.programs for op in program)
    turns = {}  # of the new events, in the global order
    for event in range(events, events + draw(st.integers(1, 3))):
        job.groups.append(job.groups[0])
        op, turns[event] = Op(event, "barrier", len(job.groups) - 1), draw(st.integers(0, events)) - 0.5
        chosen, probes = draw(st.integers(0, len(job.programs) - 1)), draw(st.booleans())
        for rank, program in enumerate(job.programs):
            program += [replace(op, probes=probes, threaded=not probes)] if rank == chosen else [op] * (not probes)
            program.sort(key=lambda each: turns.get(each.event, each.event))
    return job


@st.composite
def faulty_jobs(draw):
    job = draw(jobs())
    job.culprit = draw(st.sampled_from([rank for rank, program in enumerate(job.programs) if program]))
    program = job.programs[job.culprit]
    at = draw(st.integers(0, len(program) - 1))
    op, job.fault = program[at], draw(st.sampled_from(FAULTS))
    if (job.fault == "swap" and at + 1 == len(program)) or (job.fault.startswith("re") and op.name == "barrier"):
        job.fault = "drop"
    job.events = (op.event, program[at + 1].event) if job.fault == "swap" else (op.event,)
    changed = {
        "drop": [],
        "swap": [*program[at + 1 : at + 2], op],
        "reshape": [replace(op, count=op.count + 1)],
        "retype": [replace(op, dtype="int32")],
        "crash": [Op(op.event, "crash")],
    }
    program[at : at + len(job.events)] = changed[job.fault]
    return job


def examples(variable, default):
    count = int(os.environ.get(variable, default))
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
    )


def some(variable, default, kinds=None):
    """The same each time. By default, correct and faulty ones."""
    drawn = []

    @examples(variable, default)
    @given(st.one_of(jobs(), faulty_jobs(), faulty_jobs()) if kinds is None else kinds)
    def draw(job):
        drawn.append(job)

    draw()
    return drawn


def schedule(program):
    """The actions of one rank: ("issue", "wait" or "start" a thread, the operation's place in the program)."""
    actions = []
    for at in range(len(program) + 3):
        actions += [("start" if op.threaded else "issue", at) for op in program[at : at + 1]]
        waited = (earlier for earlier, op in enumerate(program) if earlier + op.delay == at and not op.threaded)
        actions += [("wait", earlier) for earlier in waited]
    return actions


class Simulator:
    """An operation completes once all of its parties have issued theirs, if it is the same operation."""

    def __init__(self, job):
        self.job, self.queues, self.slots = job, {}, {}
        # The main threads come first, in the order of their ranks, and the others join the list as they start.
        self.todo = [[*schedule(program), ("exit", None)] for program in job.programs]
        self.rank_of = list(range(len(job.programs)))

    def parties(self, rank, op):
        if op.name in ("send", "recv"):
            return (rank, op.other) if op.name == "send" else (op.other, rank)
        return self.job.groups[op.group]

    def row(self, rank, at):
        queue, position = self.slots[rank, at]
        return [ops[position] if position < len(ops) else None for ops in queue.values()]

    def threads_of(self, rank):
        return [thread for thread, todo in enumerate(self.todo) if todo and self.rank_of[thread] == rank]

    def is_probing(self, thread):
        action, at = self.todo[thread][0]
        return action == "wait" and self.job.programs[self.rank_of[thread]][at].probes

    def can_step(self, thread):
        """A probe can too, by its timeout."""
        if not self.todo[thread]:
            return False
        rank, (action, at) = self.rank_of[thread], self.todo[thread][0]
        if action != "wait" or self.is_probing(thread):
            return action != "exit" or self.threads_of(rank) == [thread]
        row = self.row(rank, at)
        if None not in row and row[0].name == "send":  # gloo takes a message into any buffer that is large enough
            return row[0].count <= row[1].count
        return None not in row and len({self.meaning(op)[:3] for op in row}) == 1

    @staticmethod
    def meaning(op):
        name = "message" if op.name in ("send", "recv") else op.name
        return name, op.other * (name in ("broadcast", "reduce")), op.count * (name != "barrier"), op.dtype

    def step(self, thread):
        rank, (action, at) = self.rank_of[thread], self.todo[thread].pop(0)
        if action == "start":
            self.todo.append([("issue", at), ("wait", at)])
            self.rank_of.append(rank)
        op = self.job.programs[rank][at] if action == "issue" else None
        if op and op.name == "crash":
            self.todo[rank].clear()
        elif op:
            parties = self.parties(rank, op)
            queue = self.queues.setdefault((op.group, op.name in COLLECTIVES, parties), {each: [] for each in parties})
            self.slots[rank, at] = queue, len(queue[rank])
            queue[rank].append(op)
        return action, op

    def went_wrong(self):
        rows = [self.row(*slot) for slot in self.slots]
        disagree = any(len({self.meaning(op) for op in row if op}) > 1 for row in rows)
        return any(self.todo) or disagree or self.job.fault == "crash"


# Between any two calls, a rank may change its stream, run a long kernel, sleep, or wait for its stream.
WHIMS_ON_A_GPU = """
import random
whims, streams = random.Random({seed} + rank), [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
def pause():
    torch.cuda.set_stream(whims.choice(streams))
    whims.choices([lambda: kernel(0.6), lambda: time.sleep(0.6), lambda: ones().cpu(), int], [1, 1, 6, 6])[0]()
torch.set_default_device(rank)
"""


def source(job, whims="def pause(): pass"):
    """The same job for real ranks. A line of its own for each event, marked where the fault touches it."""
    probed = {op.group for program in job.programs for op in program if op.probes}
    made = [(list(each), 1 if at in probed else 1800) for at, each in enumerate(job.groups)][1:]
    lines = [f"groups = [None, *(dist.new_group(ranks, timedelta(seconds=limit)) for ranks, limit in {made})]"]
    lines.append(
        "def issue(name, group, other, count, dtype, delay):\n"
        "    data, group = torch.zeros(count, dtype=getattr(torch, dtype)), groups[group]\n"
        "    gathered = [data.clone() for _ in range(dist.get_world_size(group))]\n"
        "    own = {'barrier': (), 'all_reduce': (data,), 'all_gather': (gathered, data)}.get(name, (data, other))\n"
        "    if name == 'crash':\n        return divmod, (1, 0), {}\n"
        "    if name in ('send', 'recv'):\n        return getattr(dist, 'i' + name), own, {'group': group}\n"
        "    return getattr(dist, name), own, {'group': group, 'async_op': bool(delay)}"
    )
    events = sorted({op.event for program in job.programs for op in program} | set(job.events))
    lines += [
        f"def event_{each}(call, args, options): return call(*args, **options){'  # <-' * (each in job.events)}"
        for each in events
    ]
    plans = [[(action, at, vars(program[at])) for action, at in schedule(program)] for program in job.programs]
    lines.append(
        "def run(op, sleep=0):\n    time.sleep(sleep)\n    try:\n"
        "        call = issue(op['name'], op['group'], op['other'], op['count'], op['dtype'], op['delay'])\n"
        "        return globals()[f\"event_{op['event']}\"](*call)\n"
        "    except RuntimeError if op['probes'] else ():\n        return None\n"
        f"works, threads = {{}}, []\nfor action, at, op in {plans}[rank]:\n"
        "    pause()\n    if action == 'wait':\n        works[at] and works[at].wait()\n"
        "    elif action == 'start':\n        threads.append(threading.Thread(target=run, args=(op, 0.8)))\n"
        "        threads[-1].start()\n    else:\n        works[at] = run(op)\n"
        "[each.join() for each in threads]"
    )
    return "\n".join([whims, lines[0], "dist.barrier()", *lines[1:]]) + "\n"
