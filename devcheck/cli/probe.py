from . import options


def probe(json_file: options.JsonFile = None) -> None:
    """GPUs, their processes and ranks, from NVML; the software versions."""
    options.require_linux()
    options.require_writable(json_file)
    from ..diagnosis.occupancy import strays
    from ..report.run import Outcome
    from ..report.terminal import Terminal
    from ..supervisor import folder, nvml

    run = folder.new_run("probe", [])
    run.survey, run.finished = nvml.survey(), True
    findings, unknowns = strays(run.survey)
    run.survey.unknowns += unknowns
    run.outcome = Outcome(findings=findings, versions=folder.installed_versions())
    Terminal(stderr=False).survey(run.survey, run.outcome, run.versions)
    options.publish(json_file, run)
