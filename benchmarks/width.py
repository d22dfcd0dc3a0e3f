"""From recorded traces of many ranks to the verdict. The traces are those of a real job, copied to more ranks."""

import json
import re
from pathlib import Path

from measuring import PROGRAMS, output, seconds, show, spread, torchrun

from devcheck.checks.verdict import diagnose
from devcheck.model.job import Job
from devcheck.model.reading import Reader
from devcheck.protocol.state import State
from devcheck.report.diagnostic import render
from devcheck.sources.decoding import read_state
from devcheck.sources.journal import Journal


def widen(records: Path, ranks: int) -> list[tuple[Path, State]]:
    real = {
        json.loads(text.partition("\n")[0])["environment"].get("RANK"): (text, path)
        for path in records.glob("*.jsonl")
        if (text := path.read_text())
    }
    copies = []
    for rank in range(ranks):
        text, path = real[str(min(rank, 1))]
        text = re.sub(r'"rank":\d,"size":2', f'"rank":{rank},"size":{ranks}', text)
        Path(f"{rank}.jsonl").write_text(text)
        with path.with_suffix(".now").open("rb") as file:
            copies.append((Path(f"{rank}.jsonl"), read_state(file)))
    return copies


def verdict(copies: list[tuple[Path, State]]) -> str:
    reader = Reader(job := Job())
    for path, state in copies:
        journal = Journal(path.stem)
        with path.open("rb") as file:
            journal.read(file, reader)
        reader.observe(journal.process, state)
    return render(diagnose(job).conclusions[0].finding).plain


def main() -> None:
    output("devcheck", "watch", "--out", "runs", "--", *torchrun(2), PROGRAMS / "hang.py", 2_000, expect=1)
    for ranks in (256, 1_024, 4_096):
        copies = widen(next(Path("runs").glob("*/records")), ranks)
        times = [seconds(lambda copies=copies: verdict(copies)) for _ in range(3)]
        show(
            f"verdict, {ranks:,} ranks of 2,000 collectives",
            spread(times, " s"),
            f"{len(verdict(copies).splitlines())} lines",
        )
