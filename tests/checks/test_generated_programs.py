"""DEVCHECK_EXAMPLES and DEVCHECK_REAL_EXAMPLES set how many programs are simulated, and how many run as processes."""

import random
from types import SimpleNamespace

import generated
import pytest
from generated import examples
from hypothesis import given
from hypothesis import strategies as st
from programs import Program, run_table
from support import marked_lines

from devcheck.checks.verdict import diagnose
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.protocol.collectives import (
    CallRecord,
    FailedRecord,
    GroupRecord,
    JoinedRecord,
    WorldRecord,
)
from devcheck.protocol.processes import CrashRecord, EndedRecord, ExitRecord, ProcessRecord
from devcheck.protocol.state import State, Wait
from devcheck.protocol.values import CallSite, Failure, Frame, Signature

PARENT = 1
HANGS = {"missing-collective", "collective-mismatch", "deadlock"}
CODES = {"drop": HANGS, "swap": HANGS, "crash": {"rank-crash"}}


class Watched:
    """Turns the simulator's steps into the records that agents would write."""

    def __init__(self, program):
        self.simulator, self.job, self.op_ids, self.sequences = generated.Simulator(program), Job(), {}, {}
        self.reader = Reader(self.job)
        self.reader.add(ProcessRecord(pid=PARENT, program=("train.py",)))
        if program.retried:
            for rank, process in enumerate(self.start_ranks(program, attempt=1)):
                self.reader.read(process, [CrashRecord(Failure("MemoryError", "", (), ""), 1.5)] * (rank == 0))
                self.reader.ended(process.ending, EndedRecord(process.pid, 1.6, -15 if rank else 1))
        self.ranks = self.start_ranks(program, attempt=2)

    def start_ranks(self, program, attempt):
        size, probed = len(program.programs), {op.group for each in program.programs for op in each if op.probes}
        ranks = [self.reader.add(ProcessRecord(10 * attempt + rank, attempt, PARENT)) for rank in range(size)]
        for rank, process in enumerate(ranks):
            groups = [
                GroupRecord(at, str(at or "world"), each, "gloo", 1 if at in probed else None)
                for at, each in enumerate(program.groups)
            ]
            self.reader.read(process, [WorldRecord(rank, size, "", "port 1", attempt), *groups, JoinedRecord()])
        return ranks

    def step(self, thread):
        rank, at = self.simulator.rank_of[thread], self.simulator.todo[thread][0][1]
        if self.simulator.is_probing(thread):
            self.reader.read(self.ranks[rank], [FailedRecord([self.op_ids[rank, at]], "Timed out waiting 1000ms")])
        action, op = self.simulator.step(thread)
        frames = (Frame("train.py", op.event + 1, "event"),) if op else ()
        if action == "exit":
            self.reader.read(self.ranks[rank], [ExitRecord(0)])
        elif op and op.name == "crash":
            self.reader.read(self.ranks[rank], [CrashRecord(Failure("Error", "", frames, ""), 0), ExitRecord(0)])
        elif op:
            is_message = op.name in ("send", "recv")
            sequence = self.sequences.setdefault(
                (op.group, (op.name, op.other) if is_message else ()), len(self.sequences)
            )
            self.op_ids[rank, at] = (sequence, self.simulator.slots[rank, at][1])
            data = (
                {}
                if op.name == "barrier"
                else {"dtype": op.dtype, "item_bytes": 4, "shape": (op.count,), "count": op.count}
            )
            other = (
                {"peer": op.other} if is_message else {"root": op.other} if op.name in ("broadcast", "reduce") else {}
            )
            call = CallRecord(at, op.group, sequence, Signature(op.name, **data, **other), CallSite(frames, op.name))
            self.reader.read(self.ranks[rank], [call, [at]])

    def verdicts(self, order):
        """One after every step. A rank shows as waiting whenever a wait is next, even one that is about to end."""
        while runnable := [each for each in range(len(self.simulator.todo)) if self.simulator.can_step(each)]:
            self.step(order.choice(runnable))
            for rank, process in enumerate(self.ranks):
                upcoming = {each: self.simulator.todo[each][0] for each in self.simulator.threads_of(rank)}
                waiting = {each: at for each, (action, at) in upcoming.items() if action == "wait"}
                waits = [Wait([self.op_ids[rank, at]], main=each == rank) for each, at in waiting.items()]
                helpers = ["another thread" for each in upcoming.keys() - waiting.keys() - {rank}]
                self.reader.observe(process, State(0, process.operations, waits=waits, helpers=helpers))
            yield diagnose(self.job)


@examples("DEVCHECK_EXAMPLES", 300)
@given(generated.jobs(), st.integers())
def test_a_correct_program_gets_no_finding_at_any_moment(program, seed):
    watched = Watched(program)
    assert not any(verdict.conclusions or verdict.standstills for verdict in watched.verdicts(random.Random(seed)))
    assert not watched.simulator.went_wrong()


@examples("DEVCHECK_EXAMPLES", 300)
@given(generated.resilient_jobs(), st.integers())
def test_a_program_with_threads_caught_timeouts_and_retries_is_never_stopped_and_ends_clean(program, seed):
    watched = Watched(program)
    for verdict in watched.verdicts(random.Random(seed)):
        assert all(each.undoable for each in verdict.standstills.values())
        assert all(each.rests_on_waits for each in verdict.conclusions)  # which is withdrawn when the wait ends
    assert not watched.simulator.went_wrong() and not diagnose(watched.job, status=0).conclusions


@examples("DEVCHECK_EXAMPLES", 300)
@given(generated.faulty_jobs(), st.integers())
def test_an_injected_fault_is_found_first_and_no_rank_that_can_go_on_is_called_stuck(program, seed):
    watched, stuck = Watched(program), {}
    for verdict in watched.verdicts(random.Random(seed)):
        for process in (each for standstill in verdict.standstills.values() for each in standstill.stuck_waits):
            stuck.setdefault(process.rank, len(watched.simulator.todo[process.rank]))
    assert stuck == {rank: len(todo) for rank, todo in enumerate(watched.simulator.todo) if todo}
    assert bool(verdict.conclusions) == watched.simulator.went_wrong()
    if verdict.conclusions:
        first = verdict.conclusions[0].finding
        assert first.code in CODES.get(program.fault, {"collective-mismatch"})
        assert is_blamed(program, first.sites, {event + 1 for event in program.events}), first


def is_blamed(program, sites, lines):
    """One barrier passes for another, so where one is dropped or swapped only the rank can be known."""
    ranks = {rank for site in sites for rank in site.ranks}
    dropped_barrier = any(
        op.name == "barrier" and op.event in program.events for each in program.programs for op in each
    )
    return bool(lines & {site.line for site in sites}) or (dropped_barrier and program.culprit in ranks)


@pytest.mark.slow
def test_generated_programs_as_real_processes(tmp_path):
    drawn = generated.some("DEVCHECK_REAL_EXAMPLES", 12)
    table = {
        f"program-{at}": Program(generated.source(each), ranks=len(each.programs)) for at, each in enumerate(drawn)
    }
    wrong = []
    for program, (name, (outcome, file)) in zip(drawn, run_table(table, tmp_path).items(), strict=True):
        simulated = Watched(program)
        list(simulated.verdicts(random.Random(0)))
        findings = outcome["findings"]
        if not simulated.simulator.went_wrong():
            right = not findings and outcome["status"] == 0
        elif findings:
            sites = [SimpleNamespace(**site) for site in findings[0]["sites"]]
            right = findings[0]["code"] in CODES.get(program.fault, {"collective-mismatch"})
            right = right and is_blamed(program, sites, set(marked_lines(file)))
        else:  # gloo lets a root go on before all have come, which can get a swap through
            right = program.fault == "swap" and outcome["status"] == 0
        wrong += [] if right else [(name, program, findings)]
    assert not wrong


@pytest.mark.slow
def test_generated_programs_with_threads_and_caught_timeouts_as_real_processes(tmp_path):
    drawn = generated.some("DEVCHECK_REAL_EXAMPLES", 8, generated.resilient_jobs())
    table = {f"job-{at}": Program(generated.source(each), ranks=len(each.programs)) for at, each in enumerate(drawn)}
    outcomes = [(each["status"], each["stopped"], each["findings"]) for each, _ in run_table(table, tmp_path).values()]
    assert outcomes == [(0, "", [])] * len(drawn)
