import json
import os
import shutil
import socket
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from support import devcheck, forking_script, watch

from devcheck.report import json_report
from devcheck.report.redaction import Redactor

SAVED = Path(__file__).with_name("format-1")
SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
FORMATS = ("md", "html", "json", "junit")
MARKUP = "<img src=x> ``` ]]> @someone \x1b[31m \x00 %0A\n::error::forged"


def reports(*folder):
    done = {form: devcheck("report", *folder, "--format", form) for form in FORMATS}
    assert all(each.status == 0 for each in done.values()), done
    return {form: each.stdout for form, each in done.items()}


def tags(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(page)
    return found


def edited(change):
    run = json.loads((SAVED / "watch/run.json").read_text())
    change(run)
    Path("run.json").write_text(json.dumps(run))
    return "."


def test_the_published_schema_is_the_codes():
    assert json_report.schema() == SCHEMA


@pytest.mark.parametrize(("kind", "cases"), [("watch", 1), ("run", 12)])
def test_a_saved_folder_of_format_1_opens_whole_without_its_scripts(kind, cases):
    texts = reports(SAVED / kind)
    document = json.loads(texts["json"])
    jsonschema.validate(document, SCHEMA)
    saved = json.loads((SAVED / kind / "run.json").read_text())
    for finding in (each for result in saved["scenarios"] for each in result["buggy"]["findings"]):
        finding["blamed"] = []  # it is newer than these runs
    assert document.get("scenarios", []) == saved["scenarios"] and (saved["outcome"] or {}).keys() <= document.keys()
    assert len(ElementTree.fromstring(texts["junit"]).findall(".//testcase")) == cases
    assert all("self.val_acc.compute()" in text for text in texts.values())
    assert "first divergence" in texts["html"] and "Who waits for whom" in texts["html"]
    assert not tags(texts["html"]) & {"script", "link", "src", "href"} and len(texts["md"]) < 65_536


def test_the_node_folders_of_format_1_are_still_merged():
    assert devcheck("report", SAVED / "node-0", SAVED / "node-1", "-o", "merged.json").status == 0
    (finding,) = json.loads(Path("merged.json").read_text())["findings"]
    assert (finding["code"], [site["line"] for site in finding["sites"]]) == ("deadlock", [9, 9])


def test_nothing_private_or_active_reaches_a_report(tmp_path):
    secrets = {
        "MY_SERVICE_TOKEN": "plain-words-value",
        "USER": "some_person",
        "NCCL_DEBUG": "WARN",
        "OTHER": "unlisted",
    }
    forking_script(
        f"""
        import socket
        said = [os.environ["MY_SERVICE_TOKEN"], sys.argv, os.path.expanduser("~/data"), socket.gethostname()]
        raise ValueError(said, dict(password="in-the-source"), "some_person at 203.0.113.9") from OSError({MARKUP!r})
        """
    )
    actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md", "GITHUB_WORKSPACE": str(tmp_path.parent)}
    done = watch("python", "train.py", "--api-key", "on-the-line", env={**os.environ, **secrets, **actions})
    texts = {**reports(), "--json": Path("result.json").read_text(), "summary": Path("summary.md").read_text()}
    private = ["plain-words", "on-the-line", "in-the-source", "some_person", "203.0.113", "unlisted", f"{Path.home()}/"]
    for form, text in texts.items():
        assert [each for each in [*private, f"'{socket.gethostname()}'", "\x1b", "\x00"] if each in text] == [], form
        assert "WARN" in text
    assert "img" not in tags(texts["html"]) | tags(MarkdownIt().render(texts["md"]))
    ElementTree.fromstring(texts["junit"])
    place = f"file={tmp_path.name}/train.py,line={done.findings[0]['sites'][0]['line']}"
    assert f"::error {place},title=devcheck%3A rank-crash::" in done.stderr


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("postgres://me:p4ss@db.example.com:5432/x", ["p4ss", "me:", "example"]),
        ("https://bucket.example.com/o?X-Amz-Signature=abc123def&x=1", ["abc123def", "bucket"]),
        ("Authorization: Bearer abc.DEF-123456", ["DEF-123456"]),
        ("login('hf_" + "a" * 30 + "')", ["hf_a"]),
        ('os.environ["WANDB_API_KEY"] = "0123abcd"', ["0123abcd"]),
        ("{'client_secret': 'two words'}", ["two words"]),
        ('API_KEY = "cut at the end of the li', ["cut at"]),
        ("train.py --hf-token abcdef --lr 1", ["abcdef"]),
        ("peer [10.1.2.3]:29500, fe80::1ff:fe23:4567:890a, 00:1a:2b:3c:4d:5e", ["10.1.2.3", "fe80", "1a:2b"]),
        ("write to first.last@example.org on gpu-7.cluster.internal", ["first.last", "gpu-7"]),
        ("/home/someone/train.py and /Users/other/x", ["someone", "other"]),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIabc\n", ["MIIabc"]),
    ],
)
def test_what_looks_private_is_redacted(text, private):
    redacted = Redactor().text(text)
    assert not [each for each in private if each in redacted] and Redactor().text(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "token = tokenizer(text, max_tokens=512, pad_token='[PAD]')[1::2]",
        "sorted(rows, key=lambda row: row.loss); scores = query@keys.T",
        "c10d::allreduce_ failed at 12:30:45 on tcp://127.0.0.1:29500 with cudnn==9.10.2.21",
        "see https://pytorch.org/docs, threading.local, and root 1",
    ],
)
def test_ordinary_code_and_messages_are_left_alone(text):
    assert Redactor(["/root"], ["root"], ["localhost"]).text(text) == text


def test_markdown_fits_an_issue_however_long_the_logs_are():
    def lengthen(run):
        run["outcome"]["logs"] = [{"ranks": [rank], "text": "a line of output\n" * 5_000} for rank in range(64)]

    text = devcheck("report", edited(lengthen)).stdout
    assert len(text) < 65_536 and "Output of rank 63" in text and "missing-collective" in text


def test_a_run_that_was_cut_short_shows_what_it_has_and_is_no_pass():
    texts = reports(edited(lambda run: run.update(finished=False, outcome=None)))
    assert all("cut short" in texts[form] for form in ("md", "html", "junit"))
    assert json.loads(texts["json"])["finished"] is False


@pytest.mark.parametrize(
    ("prepare", "says"),
    [
        (lambda: None, "holds no saved run"),
        (lambda: Path("run.json").write_bytes((SAVED / "watch/run.json").read_bytes()[:500]), "is damaged"),
        (lambda: Path("run.json").write_text("[1]"), "not a saved run"),
        (lambda: edited(lambda run: run.update(format=2, outcome=7)), "from a newer devcheck"),
        (lambda: edited(lambda run: run["outcome"].update(findings=[{}])), "missing required field"),
        (lambda: os.symlink(SAVED / "watch/run.json", "run.json"), "is a link"),
        (lambda: os.mkfifo("run.json"), "special file"),
    ],
)
def test_a_folder_that_is_no_whole_run_gets_one_line_and_the_old_report_is_kept(prepare, says):
    prepare()
    Path("old.md").write_text("kept")
    done = devcheck("report", ".", "-o", "old.md")
    assert (
        (done.status, Path("old.md").read_text()) == (2, "kept")
        and says in done.stderr
        and done.stderr.count("\n") == 1
    )


def test_the_default_is_the_latest_run():
    shutil.copytree(SAVED / "run", ".devcheck/20000101-000000000-x")
    watch("true")
    assert "saw no torch process" in devcheck("report").stdout
