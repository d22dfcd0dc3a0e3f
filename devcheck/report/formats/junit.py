"""JUnit XML: a test case for each scenario, or for each finding."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ...checks.outcome import Outcome
from .. import diagnostic, summary
from ..run import Run
from ..text import one_line, printable

Case = tuple[str, str, str, str]  # name, verdict (failure, error, skipped or none), message, text


def render(run: Run) -> str:
    cases = _of_job(run.outcome, run.finished) if run.outcome else []
    for result in run.scenarios:
        findings = [diagnostic.render(each).plain for _, outcome in summary.paths(result) for each in outcome.findings]
        text = "\n".join([*findings, *(f"{name}: {value}" for name, value in summary.comparison(result))])
        verdict = {"failed": "failure", "skipped": "skipped"}.get(result.status, "")
        cases.append((result.name, verdict, result.reason, text))
    if not run.finished:
        cases.append(("the run finishes", "error", summary.CUT_SHORT, ""))
    verdicts = [verdict for _, verdict, _, _ in cases]
    counts = {name: str(verdicts.count(name.removesuffix("s"))) for name in ("failures", "errors", "skipped")}
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", {"name": "devcheck", "tests": str(len(cases)), **counts})
    properties = SubElement(suite, "properties")
    for name, value in summary.facts(run):
        SubElement(properties, "property", name=name, value=one_line(value))
    for name, verdict, message, text in cases:
        case = SubElement(suite, "testcase", classname=f"devcheck.{run.kind}", name=one_line(name))
        SubElement(case, verdict or "system-out", {"message": one_line(message)} if verdict else {}).text = printable(
            text
        )
    indent(suites)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(suites, "unicode") + "\n"


def _of_job(outcome: Outcome, finished: bool) -> list[Case]:
    cases = []
    for finding in outcome.findings:
        place = (
            f" at {finding.sites[0].file}:{finding.sites[0].line}" if finding.sites and finding.sites[0].file else ""
        )
        verdict = "" if finding.severity == "note" else "failure"
        cases.append((finding.code + place, verdict, finding.summary, diagnostic.render(finding).plain))
    cases += [("the job is fully checked", "error", gap, "") for gap in outcome.gaps]
    if finished and not any(verdict for _, verdict, _, _ in cases):
        verdict = "failure" if outcome.stopped != "steps" and (outcome.status or outcome.stopped) else ""
        cases.append(("the job succeeds", verdict, summary.ending(outcome), summary.ending(outcome)))
    return cases
