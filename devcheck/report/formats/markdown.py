"""A report to paste into a GitHub issue. Users' text stands only in code, where nothing is markup or a mention."""

import html
import re

from ...checks.outcome import Outcome
from .. import diagnostic, gpu_table, summary
from ..run import Run
from ..text import log_text, one_line, printable, tail
from . import tracebacks

MOST_CHARACTERS = 65_000  # GitHub takes 65,536
_LEFT_OUT = "\n_The rest does not fit in an issue: `devcheck report --format html` has all of it._\n"


def render(run: Run) -> str:
    """Logs shrink until all fits. If that is not enough, it ends between two blocks."""
    for characters in (8_000, 2_000, 500, 0):
        blocks = _blocks(run, characters)
        if sum(len(block) + 2 for block in blocks) <= MOST_CHARACTERS:
            break
    kept, room = [], MOST_CHARACTERS
    for block in blocks:
        room -= len(block) + 2
        if room < 0:
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n" + (_LEFT_OUT if len(kept) < len(blocks) or not characters else "")


def _blocks(run: Run, characters: int) -> list[str]:
    blocks = [f"### devcheck: {_code(summary.title(run))}"] + [summary.CUT_SHORT] * (not run.finished)
    if run.outcome:
        blocks += _findings(run.outcome)
    blocks.append("\n".join(f"- **{name}:** {_code(value)}" for name, value in summary.facts(run)))
    if run.outcome:
        blocks += _details(run.outcome, characters)
    if run.scenarios:
        blocks.append(_table(summary.scenario_rows(run.scenarios)))
    for result in run.scenarios:
        blocks.append(f"#### {_code(result.name)}: {result.status}")
        values = [f"{name}: {value}" for name, value in summary.comparison(result)]
        blocks.append(_fenced("\n".join(map(one_line, filter(None, [result.summary, *values, result.reason])))))
        for name, outcome in summary.paths(result):
            blocks += _findings(outcome) + _details(outcome, characters, f", {name} path")
        blocks += [_folded("The fix", result.diff, "diff")] * bool(result.diff)
    return blocks


def _findings(outcome: Outcome) -> list[str]:
    return [_fenced(diagnostic.render(finding).plain) for finding in outcome.findings]


def _details(outcome: Outcome, characters: int, whose: str = "") -> list[str]:
    blocks = [f"> {_code(remark)}" for remark in summary.remarks(outcome)]
    blocks += [_table(summary.state_rows(outcome))] * bool(outcome.states)
    if gpu_table.tells_anything(outcome.gpus) and (not whose or outcome.findings):
        blocks.append(_table(gpu_table.rows(outcome.gpus)))
    for at, (caption, text) in enumerate(summary.texts(outcome) if characters else []):
        shorten = tracebacks.shortened if at < len(outcome.tracebacks) else tail
        blocks.append(_folded(caption + whose, shorten(log_text(text), characters)))
    return blocks


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    text = one_line(text[:4_000])
    padded = f" {text} " if "`" in text else text
    return f"{_ticks(text, 1)}{padded}{_ticks(text, 1)}" if text else ""


def _fenced(text: str, language: str = "text") -> str:
    text = printable(text[:20_000])
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _folded(caption: str, text: str, language: str = "text") -> str:
    return f"<details><summary>{html.escape(caption)}</summary>\n\n{_fenced(text, language)}\n\n</details>"


def _table(rows: list[list[str]]) -> str:
    header, *body = rows
    lines = [header, ["---"] * len(header), *([_code(cell).replace("|", "\\|") for cell in row] for row in body)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
