import pytest
from hangs import PROGRAMS
from programs import check, run_table


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_table(PROGRAMS, tmp_path_factory.mktemp("programs"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_its_one_finding_or_none(outcomes, name):
    check(PROGRAMS[name], *outcomes[name])
