"""Runs the examples of the manual."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from programs import Program, run_table
from support import devcheck, script, torchrun, watch

from devcheck.checks import explanations
from devcheck.checks.findings import Code
from devcheck.discovery import modules_in

ROOT = Path(__file__).parents[2]
MODEL = "torch.manual_seed(rank)\nmodel = DDP(nn.Linear(4, 4).cuda())\n"


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def modules_of(family):
    return modules_in(f"devcheck.checks.{family.name}")


def test_every_code_is_explained_by_the_manuals_own_text():
    modules = [each for family in ROOT.glob("devcheck/checks/*/__init__.py") for each in modules_of(family.parent)]
    codes = {code for module in modules for code in vars(module).values() if isinstance(code, Code)}
    assert sorted(code.name for code in codes) == sorted(explanations.files())
    index, listed = (ROOT / "docs/findings.md").read_text(), devcheck("explain").stdout
    for name, severity in codes:
        assert str(explanations.files()[name].relative_to(ROOT)) in index and name in listed
        assert explanations.gist(name).split()[1].strip(".;") == severity
    assert devcheck("explain", "deadlock").stdout == explanations.explanation("deadlock")
    assert devcheck("explain", "deadlok").status == 2


@pytest.mark.slow
def test_each_failing_example_gets_its_code_and_each_fix_gets_none(tmp_path):
    table = {
        f"{code}.{kind}": Program(MODEL + example, backend="nccl", gpus=True, deadline=5 if code == "stall" else 60)
        for code in explanations.files().keys() - {"result-differs"}  # which takes `compare`
        for kind, example in zip(("failing", "fixed"), blocks(explanations.explanation(code), "python"), strict=True)
    }
    found = {
        name: [each["code"] for each in outcome["findings"]]
        for name, (outcome, _) in run_table(table, tmp_path).items()
    }
    assert found == {name: [name.partition(".")[0]] * name.endswith("failing") for name in table}


def test_the_readme_leads_from_a_hanging_script_to_a_report():
    script(
        "dist.init_process_group('gloo')\nif dist.get_rank() == 0:\n    dist.all_reduce(torch.ones(1))\ndist.barrier()"
    )
    _, *commands = blocks((ROOT / "README.md").read_text(), "sh")[1].splitlines()
    on_loopback = [command.replace("torchrun --nproc-per-node 2", shlex.join(torchrun())) for command in commands]
    assert [subprocess.run(command, shell=True, capture_output=True).returncode for command in on_loopback] == [1, 0]
    assert "error[missing-collective]: rank 0 calls `all_reduce()`" in Path("report.md").read_text()


def test_the_reference_pages_examples_run():
    examples = "\n".join(blocks((ROOT / "docs/reference.md").read_text(), "python"))
    script("torch.cuda.set_device(int(os.environ['RANK']))\ndist.init_process_group('nccl')\n" + examples)
    watch(*torchrun(), "train.py", options=["--virtual-gpus", "2", "--ignore", "stray-context"]).assert_clean()


def test_the_scenario_pages_folder_is_reproduced():
    page = (ROOT / "docs/scenarios.md").read_text()
    Path("mine").mkdir()
    Path("mine/scenario.toml").write_text(blocks(page, "toml")[0])
    Path("mine/buggy.py").write_text(blocks(page, "python")[0])
    assert "reproduced" in devcheck("run", "mine").stderr


@pytest.mark.downloads
def test_the_package_runs_when_installed_from_a_wheel_or_a_git_url(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, "clone"], check=True)
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", "dist", "clone"], check=True)
    for at, source in enumerate([*Path("dist").glob("*.whl"), f"git+file://{tmp_path}/clone"]):
        subprocess.run(["uv", "pip", "install", "--quiet", "--no-deps", "--target", f"site-{at}", source], check=True)
        assert not Path(f"site-{at}/scenarios").exists()
        command = f"PYTHONPATH={tmp_path}/site-{at} python -m devcheck"
        shown = subprocess.check_output(
            f"{command} run ddp-hang && {command} report --format html", shell=True, text=True
        )
        assert "1 scenario: 1 reproduced" in shown
