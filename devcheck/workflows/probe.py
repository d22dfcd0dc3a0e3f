"""`devcheck probe`: the GPUs and their processes, as NVML shows them."""

from pathlib import Path

from ..checks.outcome import Outcome
from ..checks.verdict import diagnose
from ..model.gpus import strays_in_survey
from ..model.job import Job
from ..report.terminal import Terminal
from ..sources import nvml
from ..supervisor import folder
from . import output


def probe(json_file: Path | None) -> None:
    output.require_writable(json_file)
    run, job = folder.new_run("probe", []), Job()
    run.survey = job.outside.survey = nvml.survey()
    findings = [each.finding for each in diagnose(job).conclusions]
    run.survey.unknowns += strays_in_survey(run.survey).unknowns
    run.outcome, run.finished = Outcome(findings=findings, versions=folder.installed_versions()), True
    Terminal(stderr=False).survey(run.survey, run.outcome, run.versions)
    output.publish(json_file, run)
