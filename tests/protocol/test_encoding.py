import io

import msgspec
import pytest

from devcheck.checks.outcome import outcome_of
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.protocol.collectives import CallRecord
from devcheck.protocol.encoding import VERSION, line
from devcheck.protocol.processes import ProcessRecord, VersionsRecord
from devcheck.protocol.values import CallSite, Frame, Signature
from devcheck.sources.decoding import records_in
from devcheck.sources.journal import Journal


def test_a_record_is_read_as_it_was_written():
    call_site = CallSite((Frame("entraîné {1}.py", 3, "main"),), key='a "key"\n')
    record = CallRecord(7, 0, 1, Signature("broadcast", root=0, shape=(2, 3)), call_site)
    assert list(records_in(line(record) + b"7\n7\n" + line(record), VERSION)) == [record, [7, 7], record]


def test_a_missing_field_is_an_error_and_no_default():
    with pytest.raises(msgspec.ValidationError, match="packages"):
        list(records_in(line(VersionsRecord({})).replace(b"packages", b"pakages"), VERSION))


@pytest.mark.parametrize(("version", "has_gap"), [(VERSION, False), (VERSION + 1, True)])
def test_records_of_a_later_version_are_not_called_clean(version, has_gap):
    job, written = Job(), line(ProcessRecord(5, version=version)) + line(VersionsRecord({"torch": "2.13.0"}))
    Journal("5").read(io.BytesIO(written), Reader(job))
    gaps = outcome_of(job, [], status=0).gaps
    assert any("newer devcheck" in gap for gap in gaps) == has_gap, gaps
