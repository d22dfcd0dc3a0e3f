import os
import pty
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import msgspec
import pytest
from support import Running, devcheck


def test_list_and_help_import_no_torch():
    program = "import sys, devcheck.cli as c\ntry: c.main()\nfinally: print('torch' in sys.modules)"
    listed, helped = (subprocess.getoutput(f'{sys.executable} -c "{program}" {word}') for word in ("list", "--help"))
    assert "ddp-hang " in listed and "watch" in helped
    assert listed.endswith("False") and helped.endswith("False")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["run", "ddp-hung"], "did you mean ddp-hang?"),
        (["run"], "name the scenarios"),
        (["watch"], "no command to watch"),
        (["watch", "--", "no-such-command"], "no-such-command was not found"),
        (["watch", "--", "file.py"], "try `python file.py`"),
        (["watch", "--", "./no-shebang"], "cannot run ./no-shebang"),
        (["watch", "--out", "file.py/runs", "--", "touch", "ran"], "cannot write the run folder"),
        (["watch", "--json", "absent/result.json", "--", "touch", "ran"], "cannot write --json"),
        (["watch", "--json", ".", "--", "touch", "ran"], "Is a directory"),
        (["watch", "--ignore", "typo", "--", "touch", "ran"], "no finding has the code typo"),
    ],
)
def test_bad_input_gets_one_line_and_nothing_runs(arguments, says):
    Path("file.py").touch()
    Path("no-shebang").write_text("touch ran")
    Path("no-shebang").chmod(0o755)
    done = devcheck(*arguments)
    assert done.status == 2 and says in done.stderr and done.stderr.count("\n") == 1
    assert not Path("ran").exists()


def test_another_system_gets_a_clear_message():
    program = "import sys, zoneinfo, devcheck.cli as c; sys.platform = 'darwin'; c.main()"
    assert subprocess.getstatusoutput(f'{sys.executable} -c "{program}" watch -- true') == (
        2,
        "devcheck: error: this needs Linux, not darwin: use WSL 2, a container or a virtual machine",
    )


def test_two_runs_of_ddp_hang_at_once_both_reproduce_it():
    runs = [Running("run", "ddp-hang", "--json", "result.json") for _ in range(2)]
    for done in [running.finish() for running in runs]:
        assert done.status == 0 and "\x1b" not in done.stderr
        assert "rank 0 syncs `val_acc` in `compute()`, and rank 1 never does" in done.stderr
    (scenario,) = done.document["scenarios"]
    assert (scenario["status"], scenario["fixed"]["findings"]) == ("reproduced", [])
    assert scenario["fixed"]["result"] == pytest.approx(scenario["expected"])
    assert scenario["buggy"]["findings"][0]["sites"][0]["function"] == "on_validation_epoch_end"
    assert len(list(Path(".devcheck").glob("*/run.json"))) == 2


@pytest.mark.parametrize(("settings", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_it_asks_for_none(settings, coloured):
    ours, theirs = pty.openpty()
    command = ["devcheck", "watch", "--timeout", "0", "--", "sleep", "60"]
    subprocess.run(command, stderr=theirs, env={**os.environ, "TERM": "xterm", **settings})
    shown = os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
    assert b"error[stall]" in shown and (b"31m" in shown) == coloured


def test_version_and_completion():
    assert devcheck("--version").stdout == f"devcheck {metadata.version('devcheck')}\n"
    for typed, offered in [("wat", "watch"), ("explain dead", "deadlock"), ("run ddp-ha", "ddp-hang")]:
        words = {"COMP_WORDS": f"devcheck {typed}", "COMP_CWORD": str(len(typed.split()))}
        assert devcheck(env={**os.environ, **words, "_DEVCHECK_COMPLETE": "complete_bash"}).stdout.split() == [offered]


@pytest.mark.parametrize("command", ["", "list", "run", "watch", "attach", "probe", "report", "explain", "bisect"])
def test_help_is_whole_and_shows_no_python(command):
    text = devcheck(*command.split(), "--help").stdout
    assert text.startswith(f"Usage: devcheck {command}") and not re.search(
        r"<[a-z]+[>\[]|\.\.\.\]\.|[a-z ]\.\.\.$", text, re.M
    )


def test_a_release_that_is_too_old_is_named_when_a_scenario_needs_it():
    Path("site/torchmetrics-0.6.0.dist-info").mkdir(parents=True)
    Path("site/torchmetrics-0.6.0.dist-info/METADATA").write_text("Name: torchmetrics\nVersion: 0.6.0\n")
    done = devcheck("run", "ddp-hang", env={**os.environ, "PYTHONPATH": os.path.abspath("site")})
    assert done.status != 0 and "this environment has torchmetrics 0.6.0" in done.stderr


def test_installing_asks_for_no_release_of_what_the_user_may_be_diagnosing():
    needs = msgspec.toml.decode((Path(__file__).parents[2] / "pyproject.toml").read_bytes())["project"]["dependencies"]
    assert {"torch", "pytorch-lightning", "torchmetrics", "transformers"} <= set(needs)
