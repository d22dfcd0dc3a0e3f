"""What every format says about a run as a whole."""

import json
import shlex
from typing import Any

from ..checks import wording
from ..checks.outcome import Outcome, RankText
from ..checks.results.verdict import Comparison
from . import diagnostic, gpu_table
from .run import Run, ScenarioResult
from .text import head

MOST_STATES = 40
MOST_RESULT_CHARACTERS = 2_000  # the JSON report has all of it
ENDINGS = {
    "proof": "stopped the job, which could not go on",
    "stop-after": "stopped the job, which had stood still for as long as `--stop-after` allows",
    "timeout": "stopped the job at its timeout",
    "steps": "ended the job after the steps that were asked for",
    "SIGINT": "interrupted",
    "SIGTERM": "terminated",
}
CUT_SHORT = "This run was cut short, or is still going: it shows what was known when it was last saved."


def title(run: Run) -> str:
    if run.outcome and run.outcome.findings:
        first = run.outcome.findings[0]
        return f"{first.severity}[{first.code}]: {first.summary}"
    if not run.finished:
        return "an unfinished run"
    if run.comparison and run.comparison.result == "equal":
        return compared(run.comparison)
    if run.outcome:
        return run.outcome.gaps[0] if run.outcome.gaps else ending(run.outcome)
    statuses = [result.status for result in run.scenarios]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return f"{wording.count(len(statuses), 'scenario')}: {counts}"


def facts(run: Run) -> list[tuple[str, str]]:
    outcomes = [outcome for _, outcome in jobs(run)]
    versions = {**run.versions, **{name: version for each in outcomes for name, version in each.versions.items()}}
    kinds = sorted({each.gpus.kind for each in outcomes} - {"none"})
    rows = [
        ("command", shlex.join(run.command)),
        ("started", run.started.partition(".")[0].replace("T", " ") + " UTC"),
        ("outcome", ending(run.outcome) if run.outcome and run.finished else ""),
        ("coverage", coverage(run.outcome) if run.outcome and run.finished else ""),
        ("bisection", run.change),
        ("baseline", shlex.join(run.comparison.baseline) if run.comparison else ""),
        ("comparison", compared(run.comparison) if run.comparison else ""),
        ("GPUs", " and ".join(kinds) or "none used"),
        ("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("environment", " ".join(f"{name}={value}" for name, value in run.environment.items())),
    ]
    return [(name, value) for name, value in rows if value]


def jobs(run: Run) -> list[tuple[str, Outcome]]:
    """Each watched job, with its name where there are several."""
    return [("", run.outcome)] if run.outcome else [job for result in run.scenarios for job in paths(result)]


def paths(result: ScenarioResult) -> list[tuple[str, Outcome]]:
    return [(name, outcome) for name, outcome in (("buggy", result.buggy), ("fixed", result.fixed)) if outcome]


def state_rows(outcome: Outcome) -> list[list[str]]:
    return [["ranks", "at the end"], *([wording.ranks(each.ranks), each.text] for each in outcome.states[:MOST_STATES])]


def remarks(outcome: Outcome) -> list[str]:
    return [*outcome.gaps, *outcome.notices, *outcome.gpus.unknowns]


def ending(outcome: Outcome) -> str:
    severities = [finding.severity for finding in outcome.findings]
    counts = [wording.count(severities.count(each), each) for each in dict.fromkeys(severities)]
    failed = f", but the command exited with {outcome.status}" if outcome.status and not outcome.stopped else ""
    tally = ", ".join(counts) or ("not fully checked" if outcome.gaps else f"no findings{failed}")
    return "; ".join(filter(None, [ENDINGS.get(outcome.stopped), tally + gpu_table.USED[outcome.gpus.kind]]))


def coverage(outcome: Outcome) -> str:
    """What was checked, and what was not."""
    counts, checked = {"rank": outcome.ranks}, outcome.checked
    if outcome.status is not None:  # a job that is attached to is only looked at
        counts["collective"] = outcome.collectives
    if checked:
        counts |= {"step": checked.steps, "replica": checked.replicas, "batch": checked.batches}
    omitted = [*["what is named above"] * bool(outcome.gaps), *(checked.omitted if checked else ())]
    done = ", ".join(wording.count(number, noun) for noun, number in counts.items() if number or noun == "collective")
    return f"checked {done or 'nothing'}" + f"; not checked: {'; '.join(omitted)}" * bool(omitted)


def compared(comparison: Comparison) -> str:
    if comparison.result == "not compared":
        return "not compared"
    said = (
        "the job computes what its baseline does"
        if comparison.result == "equal"
        else "the job differs from its baseline"
    )
    values = wording.count(comparison.values, "evaluation value") if comparison.values else "no evaluation was reached"
    return f"{said}; compared {wording.count(len(comparison.steps), 'step')}, and {values}"


def scenario_rows(results: list[ScenarioResult]) -> list[list[str]]:
    rows = [["scenario", "status", "buggy path", "fixed path", "GPUs"]]
    for result in results:
        gpus = next((outcome.gpus.kind for _, outcome in paths(result)), "-")
        rows.append([result.name, result.status, brief(result.buggy), brief(result.fixed), gpus])
    return rows


def comparison(result: ScenarioResult) -> list[tuple[str, str]]:
    rows = [] if result.expected is None else [("single process", _shown(result.expected))]
    rows += [("releases", ", then ".join(result.releases))] * bool(result.releases)
    for name, outcome in paths(result):
        value = f"{_shown(outcome.result)}, {_difference(outcome)}"
        rows.append((name, f"no result: {brief(outcome)}" if outcome.result is None else value))
    return rows


def _shown(result: Any) -> str:
    return head(json.dumps(result), MOST_RESULT_CHARACTERS)


def _difference(outcome: Outcome) -> str:
    return "which cannot be compared" if outcome.difference is None else f"difference {outcome.difference:.3g}"


def brief(outcome: Outcome | None) -> str:
    if outcome is None:
        return "-"
    if outcome.findings:
        return outcome.findings[0].code
    return f"exit status {outcome.status}" if outcome.result is None else _difference(outcome)


def texts(outcome: Outcome) -> list[tuple[str, str]]:
    """The tracebacks, the stacks at an interruption and the logs, each with a caption."""
    stacks = [RankText(each.ranks, diagnostic.render_site(each).plain) for each in outcome.stacks]
    kinds = (("Traceback", outcome.tracebacks), ("Stack", stacks), ("Output", outcome.logs))
    return [
        (f"{kind} of {wording.ranks(each.ranks) if each.ranks else 'devcheck itself'}", each.text)
        for kind, entries in kinds
        for each in entries
    ]
