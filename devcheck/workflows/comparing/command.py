"""`devcheck compare`: does the job compute what one process would?"""

import os
from dataclasses import replace
from pathlib import Path

from ...checks import wording
from ...checks.outcome import Outcome
from ...checks.results.differences import Evidence
from ...checks.results.verdict import Comparison, judge
from ...protocol import environment
from ...protocol.comparison import CaveatRecord, ComparedRecord, EvaluatedRecord
from ...report.terminal import Terminal
from ...supervisor import folder
from ...supervisor.policy import Limits
from .. import output
from ..watch import require
from . import sides
from .sides import Side


def compare(
    command: list[str], baseline: list[str] | None, limits: Limits, out: Path | None, json_file: Path | None
) -> int:
    """Gives the exit status."""
    for each in (command, *filter(None, [baseline])):
        require(each)
    output.require_writable(json_file)
    terminal = Terminal()
    with sides.private_folder() as private:
        sides.require_isolation(private)
        run_folder, run = folder.create(out), folder.new_run("compare", command)
        folder.save(run_folder, run)
        terminal.say("running the job; nothing that it writes is kept")
        job = sides.run("job", command, run_folder, private, limits)
        outcome, own_command = job.outcome, baseline or sides.as_one_process(command)
        comparison = Comparison("not compared", own_command)
        obstacle = _failure("the job", job) or _nothing_to_compare(job, baseline)
        if not obstacle:
            terminal.say("running the baseline")
            limits, variables = _on_fewer_gpus(job, limits) if not baseline else (limits, {})
            other = sides.run("baseline", own_command, run_folder, private, limits, **variables)
            comparison, obstacle = _judge(job, other, own_command)
    outcome.gaps += [f"the runs cannot be compared: {obstacle}"] * bool(obstacle and not outcome.is_interrupted)
    run.outcome, run.comparison, run.finished = outcome, comparison, True
    folder.save(run_folder, run, may_have_vanished=True)
    terminal.conclude_comparison(outcome, comparison, folder.shown(run_folder))
    output.publish(json_file, run)
    return _exit_status(outcome)


def _failure(name: str, side: Side) -> str:
    outcome = side.outcome
    if errors := outcome.failing(strict=False):
        return f"{name} failed: {errors[0].summary}"
    if outcome.gaps:
        return f"{name} was not seen whole" + f": {outcome.gaps[0]}" * (name != "the job")
    if outcome.stopped not in ("", "steps") or (outcome.status and not outcome.stopped):
        return f"{name} was stopped" if outcome.stopped else f"{name} exited with {outcome.status}"
    return ""


def _gpus(side: Side) -> int:
    return len({each.gpu for each in side.outcome.gpus.holdings})


def _width(side: Side) -> int:
    """Its ranks, or DataParallel's GPUs."""
    return side.outcome.ranks if side.outcome.ranks > 1 else max(1, _gpus(side))


def _nothing_to_compare(job: Side, baseline: list[str] | None) -> str:
    return (
        "" if baseline or _width(job) > 1 else "the job is one process on one device; launch more, or pass `--baseline`"
    )


def _on_fewer_gpus(job: Side, limits: Limits) -> tuple[Limits, dict[str, str]]:
    """As many as one rank has used."""
    count, variables = max(1, _gpus(job) // _width(job)), {environment.IS_DERIVED: "1"}
    if "CUDA_VISIBLE_DEVICES" in os.environ or not limits.virtual_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        return limits, {**variables, "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:count])}
    return replace(limits, virtual_gpus=count), variables


def _judge(job: Side, baseline: Side, command: list[str]) -> tuple[Comparison, str]:
    """Adds what it finds to the job's outcome."""
    steps = [each.record for each in baseline.job.events(ComparedRecord)]
    values = [each.record for each in baseline.job.events(EvaluatedRecord)]
    caveats = [each.record for side in (job, baseline) for each in side.job.events(CaveatRecord)]
    evidence = Evidence(_width(job), steps, values, caveats)
    comparison, findings, obstacle = judge(evidence, command, baseline.job.scripts)
    if baseline.outcome.ranks > 1:
        obstacle = f"the baseline has {wording.count(baseline.outcome.ranks, 'rank')}; pass one process as `--baseline`"
    elif not findings:
        obstacle = _failure("the baseline", baseline) or obstacle
    if obstacle:
        comparison.result, findings = "not compared", []
    job.outcome.findings[:0] = findings
    job.outcome.notices += evidence.notes
    if baseline.outcome.is_interrupted:
        job.outcome.stopped = baseline.outcome.stopped
    return comparison, obstacle


def _exit_status(outcome: Outcome) -> int:
    if outcome.is_interrupted:
        return 130 if outcome.stopped == "SIGINT" else 143
    return 1 if outcome.failing(strict=False) else 2 if outcome.gaps else 0
