"""Tables of little programs, each run on real ranks. One `devcheck run` serves a whole table, to import torch once."""

import json
import textwrap
from dataclasses import dataclass

from support import PRELUDE, devcheck, marked_lines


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


def run_table(table, folder):
    for name, program in table.items():
        (folder / name).mkdir()
        (folder / name / "buggy.py").write_text(program.source())
        settings = f'summary = "test"\nfinding = "stall"\nmin_ranks = {program.ranks}\ndeadline = {program.deadline}\n'
        settings += 'parallel = "dp"\n' * program.one_process + "needs_gpus = true\n" * program.gpus
        (folder / name / "scenario.toml").write_text(settings)
    virtual = ["--virtual"] * any(program.gpus for program in table.values())
    done = devcheck("run", *table, *virtual, "--json", "result.json", cwd=folder, timeout=1800)
    assert (folder / "result.json").exists(), done.stderr
    scenarios = json.loads((folder / "result.json").read_text())["scenarios"]
    return {each["name"]: (each["buggy"], folder / each["name"] / "buggy.py") for each in scenarios}


def check(program, outcome, file):
    findings = outcome["findings"]
    shown = json.dumps(findings) + "".join(each["text"] for each in outcome["tracebacks"] or outcome["logs"])
    assert not outcome["gaps"], (outcome["gaps"], shown)
    assert [finding["code"] for finding in findings] == [program.code] * bool(program.code), shown
    if program.code is None:
        assert outcome["status"] == 0, shown
        assert program.says in " ".join(outcome["notices"]), outcome["notices"]
        return
    first = findings[0]
    assert first["sites"][0]["line"] in marked_lines(file), shown
    assert program.says in " ".join([first["summary"], *first["notes"], first["help"]]), shown
