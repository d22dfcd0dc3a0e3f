import os
import subprocess
from pathlib import Path

import pytest

SAVED = Path(__file__).parents[1] / "report/format-1"
PRINTING = [
    ["report", SAVED / "watch"],
    ["report", SAVED / "run", "--format", "html"],
    ["list"],
    ["explain", "deadlock"],
    ["probe"],
    ["--help"],
]


def redirected(arguments, redirection, **options):
    command = ["sh", "-c", f'exec devcheck "$@" {redirection}', "sh", *arguments]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)
    return done.returncode, done.stderr


@pytest.mark.parametrize("arguments", PRINTING, ids=lambda arguments: arguments[0])
@pytest.mark.parametrize(("redirection", "says"), [(">&-", "Bad file descriptor"), (">/dev/full", "No space left")])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_stdout_that_cannot_be_written_gets_one_line(arguments, redirection, says, unbuffered):
    status, said = redirected(arguments, redirection, env={**os.environ, "PYTHONUNBUFFERED": unbuffered})
    assert status == 2 and says in said and said.count("\n") == 1


@pytest.mark.parametrize("arguments", PRINTING, ids=lambda arguments: arguments[0])
def test_a_pipe_that_nobody_reads_gets_no_message(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        assert redirected(arguments, "", stdout=pipe)[1] == ""


def test_what_prints_nothing_needs_no_stdout_or_stderr():
    assert redirected(["report", SAVED / "watch", "-o", "report.md"], ">&- 2>&-") == (0, "")
    assert redirected(["watch", "--", "sh", "-c", "test ! -e /proc/$$/fd/1 && touch closed"], ">&- 2>&-")[1] == ""
    assert "missing-collective" in Path("report.md").read_text() and Path("closed").exists()
