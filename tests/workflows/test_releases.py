import math
import os
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version
from support import devcheck, script, torchrun

from devcheck.workflows.bisection import search


@pytest.fixture
def index(monkeypatch, tmp_path):
    """Releases 1 to 9 of a package, in a folder that uv's own settings point at."""
    Path("wheels").mkdir()
    for number in range(1, 10):
        with zipfile.ZipFile(f"wheels/toy-{number}.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("toy.py", "import absent_module" if number == 5 else f"number = {number}")
            wheel.writestr(
                f"toy-{number}.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: toy\nVersion: {number}.0\n"
            )
            wheel.writestr(
                f"toy-{number}.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"toy-{number}.0.dist-info/RECORD", "")
    Path("uv.toml").write_text('no-index = true\nfind-links = ["wheels"]\n')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def bisect(condition, span="1.0..9.0"):
    return devcheck("bisect", "toy", span, "--", "python", "-c", f"import toy; assert toy.number {condition}")


@pytest.mark.parametrize(
    ("condition", "says"),
    [
        (">= 8", "it is fixed in toy 8.0: 7.0 gives exit status 1"),
        ("< 3", "it breaks in toy 3.0: 2.0 gives a pass"),
        ("< 5", "it breaks in toy 6.0: 4.0 gives a pass, 6.0 gives exit status 1; or in 5.0, which could not be tried"),
    ],
)
def test_a_fix_or_a_regression_is_found_and_a_broken_release_is_skipped(index, condition, says):
    done = bisect(condition)
    assert done.status == 0 and says in done.stdout, done.stderr
    assert "toy 5.0: skipped, as it cannot be imported" in done.stderr and "downloading toy==1.0" in done.stderr
    assert "downloading" not in bisect(condition).stderr


@pytest.mark.parametrize(
    ("span", "says"), [("1.0..9.0", "the same at 1.0 and 9.0"), ("1.0", "not a range"), ("20..30", "has 0 releases")]
)
def test_nothing_to_find_gets_a_clear_message(index, span, says):
    done = bisect("> 0", span)
    assert done.status == 2 and says in done.stderr.splitlines()[-1]


def test_without_a_network_the_message_says_so_and_nothing_counts_as_installed(tmp_path):
    offline = {**os.environ, "UV_OFFLINE": "1", "UV_NO_CACHE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    for arguments in (["run", "ddp-empty-rank", "--original"], ["bisect", "torchmetrics", "1.0..1.9", "--", "true"]):
        done = devcheck(*arguments, env=offline)
        assert done.status == 2 and "cannot reach the package index" in done.stderr
    assert not list(Path("cache/devcheck").iterdir())


@pytest.mark.parametrize("change", [1, 37, 99])
def test_the_number_of_steps_is_logarithmic(change):
    releases, tried = [Version(str(number)) for number in range(100)], []
    found = search(releases, lambda release: tried.append(release) or str(release.major >= change))
    assert (found.before.major, found.after.major) == (change - 1, change) and len(tried) <= 2 + math.ceil(
        math.log2(99)
    )


@pytest.mark.downloads
def test_an_original_is_reproduced_on_its_release():
    done = devcheck("run", "ddp-empty-rank", "ddp-mean-of-means", "--original", "--json", "result.json", timeout=900)
    old, without = done.document["scenarios"]
    assert (old["status"], without["status"]) == ("reproduced", "skipped")
    assert old["fixed"]["result"] == pytest.approx(0.303, abs=1e-3)


@pytest.mark.downloads
def test_the_release_that_fixed_an_empty_cat_metric_is_found():
    script("""
        import torchmetrics
        dist.init_process_group("gloo")
        metric = torchmetrics.CatMetric()
        if dist.get_rank() == 0:
            metric.update(torch.ones(2))
        metric.compute()
        dist.barrier()
        dist.destroy_process_group()
    """)
    done = devcheck("bisect", "torchmetrics", "1.0.0..1.9.0", "--", *torchrun(), "train.py", timeout=1800)
    assert done.status == 0 and "it is fixed in torchmetrics 1.4.0:" in done.stdout, done.stderr
