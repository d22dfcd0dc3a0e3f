import json
import os
import shutil
import socket
import traceback
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from support import devcheck, forking_script, watch

from devcheck.report.formats import json_report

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
        finding.update(blamed=[], way_out="", quantity=None)  # they are newer than these runs
    for outcome in (result[path] for result in saved["scenarios"] for path in ("buggy", "fixed")):
        outcome.update(checked=None, stacks=[], states=[])  # and so are these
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
        (lambda: devcheck("report", SAVED / "watch", "-o", "run.json"), "is a JSON report, not a saved run"),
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


@pytest.mark.parametrize("message", ["word " * 5_000, "x" * 30_000, "a row\n    indented\n" * 2_000], ids=len)
@pytest.mark.parametrize("ranks", [1, 64])
def test_a_long_message_does_not_push_out_its_traceback(message, ranks):
    try:
        raise ValueError("bad row " + message)
    except ValueError:
        text = traceback.format_exc()
    tracebacks = [{"ranks": [rank], "text": text} for rank in range(ranks)]
    report = devcheck("report", edited(lambda run: run["outcome"].update(tracebacks=tracebacks))).stdout
    assert report.count(text[text.index(", line") : text.index("ValueError: bad row ") + 25]) == ranks


def test_each_exception_of_a_chain_keeps_its_frames_and_type():
    one = 'Traceback (most recent call last):\n  File "x.py", line 1, in f\n    g()\n{}: ' + "word " * 5_000
    link = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
    tracebacks = [{"ranks": [0], "text": one.format("KeyError") + link + one.format("OSError")}]
    report = devcheck("report", edited(lambda run: run["outcome"].update(tracebacks=tracebacks))).stdout
    assert one.format("KeyError")[:200] in report and link + one.format("OSError")[:200] in report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_run_opens_under_any_name_and_is_not_overwritten(encoding):
    Path("from a colleague.txt").write_text((SAVED / "watch/run.json").read_text(), encoding)
    assert "is the saved run itself" in devcheck("report", "from a colleague.txt", "-o", "from a colleague.txt").stderr
    assert devcheck("report", "from a colleague.txt").stdout == devcheck("report", SAVED / "watch").stdout != ""


@pytest.mark.slow
def test_huge_and_odd_results_are_compared_saved_and_reported():
    printed = {
        "beyond-floats": ("1" + "0" * 400, 10**400),
        "digits": ("9" * 5_000, "9" * 5_000),
        "infinite": ("[1e999]", ["1e999"]),
        "far": ("-1.7e308", -1.7e308),
        "deep": ("[" * 600 + "]" * 600,) * 2,
        "deeper": ("[" * 100_000 + "]" * 100_000,) * 2,
        "surrogate": ('"\\ud800"',) * 2,
        "megabyte": (json.dumps([0.5] * 250_000), [0.5] * 250_000),
    }
    for name, (text, _) in printed.items():
        Path(name).mkdir()
        Path(name, "scenario.toml").write_text('summary = "odd"\nfinding = "wrong-result"')
        (line := Path(name, "line").absolute()).write_text(f"result: {text}")
        Path(name, "buggy.py").write_text(f"print(open({str(line)!r}).read())")
        Path(name, "fixed.py").write_text("print('result: 1.7e308')")
    done = devcheck("run", *printed, "--json", "result.json")
    assert done.status == 0 and len(done.stderr) < 65_536, done.stderr
    found = [(each["buggy"]["result"], each["buggy"]["difference"]) for each in done.document["scenarios"]]
    assert found == [(value, None) for _, value in printed.values()]
    assert all("megabyte" in text for text in reports().values())


def test_a_saved_result_that_is_nested_too_deeply_is_cut():
    deep = json.loads("[" * 600 + "]" * 600)
    assert "…" in json.dumps(
        json.loads(reports(edited(lambda run: run["outcome"].update(result=deep)))["json"])["result"],
        ensure_ascii=False,
    )
