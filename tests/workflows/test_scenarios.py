import shutil
import subprocess
from pathlib import Path

import pytest
from support import devcheck, needs_gpu, torchrun

SCENARIOS = Path(__file__).parents[2] / "scenarios"
NAMES = sorted(path.parent.name for path in SCENARIOS.glob("*/scenario.toml"))


def run(*arguments):
    done = devcheck("run", *arguments, "--json", "result.json", timeout=900)
    return done, {each["name"]: each for each in done.document["scenarios"]}


def copy_of(name, file="", old="", new=""):
    shutil.copytree(SCENARIOS / name, "my scenario")
    if file:
        path = Path("my scenario", file)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return "my scenario"


@pytest.mark.parametrize(
    "ranks",
    [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)],
)
def test_all_are_reproduced(ranks):
    done, results = run("--all", "--virtual", "--ranks", ranks)
    assert {name: each["status"] for name, each in results.items()} == dict.fromkeys(NAMES, "reproduced"), done.stderr
    assert (done.status, len(NAMES)) == (0, 16)
    assert "+        value = compute(self.auroc)" in done.stderr


@pytest.mark.gpu
@needs_gpu
def test_those_that_fit_this_machines_gpus_are_reproduced_on_them():
    done, results = run("--all", "--real", "--ranks", 1)
    assert results["ddp-metrics-cpu"]["status"] == "reproduced" and done.status == 0, done.stderr
    assert run("--all", "--real")[0].status == 0


def test_a_scenario_runs_at_its_own_minimum_and_is_skipped_below_it():
    done, results = run("ddp-metrics-cpu", "ddp-hang", "--ranks", 1, "--virtual")
    assert [each["status"] for each in results.values()] == ["reproduced", "skipped"] and done.status == 0
    assert run("ddp-hang", "--ranks", 1)[0].status == 2


def test_real_gpus_that_are_not_there_skip_it():
    done, results = run("ddp-stray-context", "--real", "--ranks", 8)
    assert done.status == 2 and "it needs 11 real GPUs" in results["ddp-stray-context"]["reason"]


def test_a_broken_fix_fails():
    done, results = run(copy_of("ddp-mean-of-means", "fixed.py", "[len(own)]", "[1]"))
    assert (done.status, results["my scenario"]["reason"]) == (1, "the fixed path gave a wrong result")


def test_a_buggy_path_that_is_right_is_not_affected():
    shutil.copy(SCENARIOS / "ddp-mean-of-means/fixed.py", Path(copy_of("ddp-mean-of-means"), "buggy.py"))
    done, results = run("my scenario")
    assert (done.status, results["my scenario"]["status"]) == (0, "not-affected")


def test_the_fix_for_an_empty_rank_holds_when_syncing_on_every_step():
    folder = copy_of("ddp-empty-rank", "fixed.py", "on_step=False)", "on_step=True)")
    fixed = Path(folder, "fixed.py")
    fixed.write_text(fixed.read_text().replace("area.update(detections)", "area(detections)"))
    _, results = run(folder, "--path", "fixed")
    assert (results[folder]["fixed"]["result"], results[folder]["buggy"]) == (15, None)


def test_ranks_that_end_before_the_last_has_started_are_not_waited_for():
    Path(copy_of("ddp-mean-of-means"), "buggy.py").write_text("import os\nos._exit(3)")
    _, results = run("my scenario", "--path", "buggy", "--ranks", 8)
    assert results["my scenario"]["buggy"]["status"] == 3


def test_a_scenario_that_never_ends_meets_its_deadline():
    folder = copy_of("ddp-mean-of-means", "buggy.py", "mean = own", "while True:\n    pass\nmean = own")
    with open(f"{folder}/scenario.toml", "a") as file:
        file.write("deadline = 5\n")
    done, results = run(folder, "--path", "buggy")
    assert (done.status, results[folder]["buggy"]["stopped"]) == (1, "timeout")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('finding = "deadlock"', "missing required field `summary`"),
        ('summary = "x"\nfinding = "hang"', "`finding` is 'hang'"),
        ('summary = "x"\nfinding = "stall"\nmin_rank = 2', "unknown field `min_rank`"),
        ('summary = "x"\nfinding = "stall"\nmin_ranks = "two"', "`min_ranks`"),
        ('summary = "x"\nfinding = stall', "line 2"),
    ],
)
def test_a_wrong_scenario_file_gets_a_message_naming_the_key(settings, says):
    Path(copy_of("ddp-hang"), "scenario.toml").write_text(settings)
    done = devcheck("run", "my scenario")
    assert done.status == 2 and says in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(("name", "launcher"), [("ddp-hang", ["python"]), ("ddp-stale-cache", torchrun())])
def test_a_fixed_script_runs_without_devcheck(name, launcher):
    assert "result: " in subprocess.check_output([*launcher, SCENARIOS / name / "fixed.py"], text=True)
