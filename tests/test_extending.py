"""A copy of devcheck gains a finding or a framework from new files alone."""

import os
import shutil
import textwrap
from pathlib import Path

from support import devcheck, forking_script, watch

SOURCE = Path(__file__).parents[1] / "devcheck"

FINDING = {
    "protocol/seeding.py": """
        from dataclasses import dataclass
        from .encoding import Record
        from .values import Stack

        @dataclass
        class SeedRecord(Record, kind="seed"):
            seed: int
            frames: Stack
    """,
    "agent/probes/training/seeding.py": """
        import torch
        from ....protocol.seeding import SeedRecord
        from ...patching import before
        from ...stacks import user_stack
        from ...writing.journal import journal

        def install():
            before(torch, "manual_seed", lambda seed: journal.write(SeedRecord(seed, user_stack())))
    """,
    "checks/training/seeding.py": """
        from ...protocol.seeding import SeedRecord
        from ..findings import Code
        from ..registry import Stage, job_check

        UNLUCKY_SEED = Code("unlucky-seed", "warning")

        @job_check(Stage.WASTE)
        def unlucky_seeds(view):
            for event in view.job.events(SeedRecord):
                if event.record.seed == 13:
                    ranks = [event.moment.process.rank]
                    site = view.scripts.site(ranks, event.record.frames)
                    yield UNLUCKY_SEED("the seed is 13", "take another", [site], blamed=ranks)
    """,
    "checks/training/unlucky-seed.md": "## unlucky-seed\n\nA warning. The seed is 13.\n",
}
FRAMEWORK = {
    "frameworks/known/coach.py": """
        from ..definition import Framework

        FRAMEWORK = Framework(packages=("coach",), remedy_for_missing=lambda missing: "ask the coach")
    """
}


def extended(files):
    shutil.copytree(SOURCE, "copy/devcheck")
    shutil.copytree(SOURCE.parent / "scenarios", "copy/devcheck/scenarios")
    for name, text in files.items():
        Path("copy/devcheck", name).write_text(textwrap.dedent(text))
    return {**os.environ, "PYTHONPATH": os.path.abspath("copy")}


def test_a_finding_is_a_record_a_probe_and_a_check():
    environment = extended(FINDING)
    done = watch("python", forking_script("torch.manual_seed(12 + rank)  # <-"), env=environment)
    done.assert_blames("unlucky-seed")
    assert done.findings[0]["blamed"] == [1]
    assert "The seed is 13" in devcheck("explain", "unlucky-seed", env=environment).stdout


def test_a_framework_is_one_module():
    Path("coach").mkdir()
    Path("coach/__init__.py").write_text("import torch.distributed as dist\ndef cheer():\n    dist.barrier()")
    train = forking_script("import coach\nif rank == 0:\n    coach.cheer()  # <-")
    done = watch("python", train, env=extended(FRAMEWORK))
    done.assert_blames("missing-collective")
    assert done.findings[0]["help"] == "ask the coach"
