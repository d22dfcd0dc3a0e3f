"""Records are read one file after another, so a rank's end may be known before all that it did."""

import pytest

from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.protocol.collectives import JoinedRecord, WorldRecord
from devcheck.protocol.processes import EndedRecord, ProcessRecord


def worlds_after(end, node):
    """Two ranks meet twice. The second time rank 0 comes at 5 and rank 1 at 6, and rank 0's end is read in between."""
    reader = Reader(job := Job())
    ranks = [reader.add(ProcessRecord(10 + rank), node * rank) for rank in (0, 1)]
    for rank in (0, 1):
        reader.read(ranks[rank], [WorldRecord(rank, 2, "", "first", 1), JoinedRecord()])
    reader.read(ranks[0], [WorldRecord(0, 2, "", "second", 5)])
    reader.ended(ranks[0].ending, end)
    reader.read(ranks[1], [WorldRecord(1, 2, "", "second", 6)])
    return [list(world.ranks) for world in job.worlds[1:]]


@pytest.mark.parametrize("node, status", [("", 0), ("", 1), ("another", 0)])
def test_a_rank_that_ended_after_the_meeting_was_in_it(node, status):
    assert worlds_after(EndedRecord(10, 9, status), node) == [[0, 1]]


@pytest.mark.parametrize("node", ["", "another"])
def test_a_rank_that_was_killed_before_its_peer_came_was_in_another_job(node):
    assert worlds_after(EndedRecord(10, 5.5, -9), node) == [[0], [1]]
