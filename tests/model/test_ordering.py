"""Happened-before, on a source that has no PIDs."""

from dataclasses import dataclass

from devcheck.checks.verdict import diagnose
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.model.waits.ordering import happened_before
from devcheck.protocol.collectives import CallRecord, GroupRecord, JoinedRecord, WorldRecord
from devcheck.protocol.encoding import Record
from devcheck.protocol.processes import ProcessRecord
from devcheck.protocol.values import CallSite, Frame, Signature


@dataclass
class Mark(Record):
    name: str


BARRIER = Signature("barrier")


def job_of(*programs, job=None, test=""):
    """Each program is a list of signatures and of names, which mark moments."""
    reader = Reader(job := job or Job())
    for rank, program in enumerate(programs):
        process, sequences = reader.add(ProcessRecord()), {}
        world = WorldRecord(rank, len(programs), "", f"store {test}", test=test)
        reader.read(process, [world, GroupRecord(0, "world", (), "gloo"), JoinedRecord()])
        for at, step in enumerate(program):
            if isinstance(step, str):
                reader.read(process, [Mark(step)])
            else:
                sequence = sequences.setdefault(step.peer is not None and (step.operation, step.peer), len(sequences))
                call_site = CallSite((Frame("train.py", at + 1, "main"),))
                reader.read(process, [CallRecord(at, 0, sequence, step, call_site), [at]])
    return job


def order_in(job):
    moments = {event.record.name: event.moment for event in job.events(Mark)}
    return {one + other for one in moments for other in moments if happened_before(moments[one], moments[other])}


def test_a_barrier_orders_what_is_before_it_on_any_rank_before_what_is_after_it():
    assert order_in(job_of(["a", BARRIER, "b"], ["c", BARRIER, "d"])) == {"ab", "ad", "cb", "cd"}


def test_a_broadcast_orders_only_from_its_root():
    broadcast = Signature("broadcast", root=0)
    assert order_in(job_of(["a", broadcast, "b"], ["c", broadcast, "d"])) == {"ab", "ad", "cd"}


def test_messages_order_through_a_third_rank():
    relay = [Signature("recv", peer=0), Signature("send", peer=2)]
    job = job_of(["a", Signature("send", peer=1), "b"], relay, ["c", Signature("recv", peer=1), "d"])
    assert order_in(job) == {"ab", "ad", "cd"}


def test_a_verdict_can_be_asked_for_one_test():
    job = job_of([BARRIER], [BARRIER], test="test_good")
    job_of([Signature("all_reduce")], [Signature("broadcast", root=0)], job=job, test="test_bad")
    assert not diagnose(job, test="test_good").conclusions
    (conclusion,) = diagnose(job, test="test_bad").conclusions
    assert conclusion.finding.code == "collective-mismatch"
    assert "this is in the test `test_bad`" in conclusion.finding.notes
