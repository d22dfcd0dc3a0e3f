import random
import re
import string
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devcheck.checks.outcome import Outcome
from devcheck.report.privacy.redaction import Redactor, allowed
from devcheck.report.privacy.secret_search import secrets_in
from devcheck.report.run import Run

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "b": string.ascii_letters + string.digits + "+/",
    "h": "0123456789abcdef",
    "l": string.ascii_letters,
    "u": string.ascii_uppercase + string.digits,
}
PRIVATE = re.compile(r"«(?:(host|address)\|)?(.*?)»", re.DOTALL)


def text_and_redacted(row):
    draw = random.Random(row).choices
    row = re.sub(r"‹(\w)(\d+)›", lambda part: "".join(draw(ALPHABETS[part[1]], k=int(part[2]))), row)
    row = row.replace("‹›", "").replace("⏎", "\n")
    return PRIVATE.sub(r"\2", row), PRIVATE.sub(lambda part: f"<{part[1] or 'secret'}>", row)


LINES = Path(__file__).with_name("redaction-table.txt").read_text("utf-8").splitlines()
TABLE = [text_and_redacted(line) for line in LINES if line and not line.startswith("#")]


def redacted(command, environment=None, **outcome):
    run = Run(kind="watch", command=command, started="", outcome=Outcome(**outcome))
    return Redactor(secrets=secrets_in(environment or {}, command)).run(run)


def test_each_string_of_the_table_loses_what_is_private_and_nothing_else():
    redactor = Redactor(["/root"], ["root"], ["localhost"])
    assert [redactor.text(text) for text, _ in TABLE] == [wanted for _, wanted in TABLE]
    assert [redactor.text(wanted) for _, wanted in TABLE] == [wanted for _, wanted in TABLE]


def test_the_manual_gives_the_size_of_the_table():
    private = sum(text != wanted for text, wanted in TABLE)
    manual = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    assert f"| {private} of {private} | 0 of {len(TABLE) - private} |" in manual


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from([part for text, _ in TABLE for part in re.split(r"(\W)", text) if part]), max_size=30))
def test_redacting_twice_changes_nothing(parts):
    redactor = Redactor(["/root"], ["alice"], ["bigbox"], ["secret", "rosebud"])
    once = redactor.text("".join(parts))
    assert redactor.text(once) == once


@pytest.mark.parametrize(
    "unit", ["a", " ", "a.", "1.", "aB3/", "key=", "token ", "-u", "://a:", "eyJ-", "login ", "key=a)", "\\", "a@"]
)
def test_a_megabyte_of_one_thing_is_searched_to_its_end(unit):
    """A search that is quadratic would not finish."""
    text = "key=" + unit * (2**20 // len(unit)) + "\npassword=rosebud"
    assert Redactor().text(text).endswith("\npassword=<secret>")


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        (["--password", "a b,c"], ["--password", "<secret>"]),
        (["--dbPass=a b", "+wandb.key=abc"], ["--dbPass=<secret>", "+wandb.key=<secret>"]),
        (["curl", "-u", "me:abc"], ["curl", "-u", "me:<secret>"]),
        (["sh", "-c", "API_KEY=abc python x.py"], ["sh", "-c", "API_KEY=<secret>"]),
        (["--master-addr", "bigbox"], ["--master-addr", "<host>"]),
        (["--token", "--lr", "1"], ["--token", "--lr", "1"]),
    ],
)
def test_a_command_keeps_its_words(command, wanted):
    assert redacted(command).command == wanted


def test_only_the_values_of_secrets_are_followed_into_other_text():
    command = ["x.py", "--monitor-key", "val_loss", "max_new_tokens=131072", "--db-pass", "from-option"]
    environment = {"ACME_KEY": "k3y9v4lue", "DB": "pg://me:from-url@db", "SORT_KEY": "length", "PWD": "/srv/job"}
    run = redacted(command, environment, notices=["val_loss 131072 length /srv/job from-option k3y9v4lue from-url"])
    assert run.outcome.notices == ["val_loss 131072 length /srv/job <secret> <secret> <secret>"]
    assert run.command == [*command[:-1], "<secret>"]


def test_a_secret_is_known_by_its_name_in_a_result_and_among_the_listed_variables():
    result = redacted([], result={"apiKey": "abc", "key": "loss"}).outcome.result
    assert result == {"apiKey": "<secret>", "key": "loss"}
    assert allowed({"NCCL_AUTH_TOKEN": "abc", "NCCL_IB_PKEY": "0x7fff"}) == {"NCCL_IB_PKEY": "0x7fff"}


def test_any_home_is_taken_out():
    assert Redactor().text("/home/someone/train.py and /Users/other/x") == "~/train.py and ~/x"
