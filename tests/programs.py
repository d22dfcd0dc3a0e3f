"""Tables of little programs, each run on real ranks. One `devcheck run` serves a whole table, to import torch once."""

import io
import itertools
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import PRELUDE, devcheck, marked_lines

from devcheck.checks.verdict import diagnose
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.sources.journal import Journal
from devcheck.sources.remains.inputs import read_remains
from devcheck.workflows.triaging.verdict import outcome_of


@dataclass
class Program:
    body: str
    code: str | None = None  # the first finding's, at a line marked `# <-`
    says: str = ""  # that finding does, or else a notice
    ranks: int = 2
    backend: str | None = "gloo"  # None: the program joins by itself, or not at all
    gpus: bool = False
    one_process: bool = False
    deadline: int = 60
    blamed: list[int] | None = None  # by that finding
    hangs: bool = False  # so it must be stopped by a proof

    def source(self):
        joining = (
            f"dist.init_process_group({self.backend!r})\ndist.barrier()\n"
            if self.backend and not self.one_process
            else ""
        )
        device = "torch.cuda.set_device(rank)\n" if self.gpus and joining else ""
        start = 'rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])\n' + device + joining
        alone = "torch.cuda.device_count()" if self.one_process else 'int(os.environ["WORLD_SIZE"])'
        return f"{PRELUDE}if {alone} == 1:\n    sys.exit(print('result: 0'))\n{start}{textwrap.dedent(self.body)}"


def run_table(table, folder, on_standin=False):
    for name, program in table.items():
        (folder / name).mkdir()
        (folder / name / "buggy.py").write_text(program.source())
        settings = f'summary = "test"\nfinding = "stall"\nmin_ranks = {program.ranks}\ndeadline = {program.deadline}\n'
        settings += 'parallel = "dp"\n' * program.one_process + "needs_gpus = true\n" * program.gpus
        (folder / name / "scenario.toml").write_text(settings)
    virtual = ["--real" if on_standin else "--virtual"] * any(program.gpus for program in table.values())
    done = devcheck("run", *table, *virtual, "--json", "result.json", cwd=folder, timeout=1800)
    assert (folder / "result.json").exists(), done.stderr
    scenarios = json.loads((folder / "result.json").read_text())["scenarios"]
    return {each["name"]: (each["buggy"], folder / each["name"] / "buggy.py") for each in scenarios}


def replayed_worlds(file):
    """The watchdog may look between any two records, and read the ranks in any order."""
    (records,) = [
        each
        for each in file.parent.parent.glob(".devcheck/*/*/buggy/records")
        if each.parts[-3][:-9] == file.parent.name  # the folder's name ends in a random suffix
    ]
    texts = {path.stem: path.read_bytes() for path in sorted(records.glob("*.jsonl"))}
    turns = [[(stem, end + 1) for end, byte in enumerate(text) if byte == ord("\n")] for stem, text in texts.items()]
    worlds = set()
    for order in (turns, turns[::-1], itertools.zip_longest(*turns)):
        job, journals = Job(), {stem: Journal(stem) for stem in texts}
        reader = Reader(job)
        for stem, end in filter(None, itertools.chain(*order)):
            journals[stem].read(io.BytesIO(texts[stem]), reader, end)
            diagnose(job)
        worlds.add(tuple(sorted(tuple(sorted(world.ranks)) for world in job.worlds)))
    return worlds


def assert_triage_agrees(outcome):
    """The ranks' output may support less than `watch` has seen, and never something else."""
    logs = {Path(f"rank_{rank}.log"): each["text"] for each in outcome["logs"] for rank in each["ranks"]}
    for path, text in logs.items():
        path.write_text("training\n" + text)
    for found in outcome_of(read_remains(list(logs))).findings[:1] if logs else ():
        assert outcome["findings"], found
        seen = outcome["findings"][0]
        # A log cannot tell a rank that is late from one that would never have come, nor see whose GPU a rank has taken.
        weaker = "device-mismatch" if seen["code"] == "duplicate-device" else "collective-timeout"
        assert found.code in (seen["code"], weaker), (found, seen)
        assert set(found.blamed) <= set(seen["blamed"] or found.blamed), (found, seen)


def check(program, outcome, file):
    assert_triage_agrees(outcome)
    assert len(replayed_worlds(file)) == 1
    findings = outcome["findings"]
    shown = json.dumps(findings) + "".join(each["text"] for each in outcome["tracebacks"] or outcome["logs"])
    assert not outcome["gaps"], (outcome["gaps"], shown)
    assert [finding["code"] for finding in findings] == [program.code] * bool(program.code), shown
    if program.code is None:
        assert (outcome["status"], outcome["stopped"]) == (0, ""), shown
        notices = [each for each in outcome["notices"] if "ran eagerly" not in each]  # of a table on virtual GPUs
        assert program.says in " ".join(notices) if program.says else not notices, notices
        return
    first = findings[0]
    assert program.blamed in (None, first["blamed"]), shown
    assert outcome["stopped"] == "proof" if program.hangs else outcome["stopped"] != "timeout", shown
    assert first["sites"][0]["line"] in marked_lines(file), shown
    skipping = [rank for site in first["sites"] if site["label"].startswith("went on") for rank in site["ranks"]]
    assert not set(skipping) & set(first["sites"][0]["ranks"]), shown
    assert program.says in " ".join([first["summary"], *first["notes"], first["help"]]), shown
