"""`devcheck report`: a saved run in one format, or the runs of a job's nodes as one."""

import sys
from pathlib import Path

import msgspec

from ..checks.outcome import outcome_of
from ..checks.stalls.stalls import STALL
from ..checks.verdict import diagnose
from ..errors import DevcheckError
from ..model.job import Job
from ..model.reading import Reader
from ..report.formats import html_report, json_report, junit, markdown
from ..report.privacy.redaction import Redactor
from ..report.run import Run
from ..sources.peers import Peer
from ..supervisor import folder
from . import output

RENDERERS = {"md": markdown.render, "html": html_report.render, "json": json_report.render, "junit": junit.render}
_BY_SUFFIX = {".html": "html", ".json": "json", ".xml": "junit"}


def report(given: list[Path], form: str | None, target: Path | None) -> None:
    output.require_writable(target, "-o")
    located = list(dict.fromkeys(map(folder.locate, given))) or [folder.locate(None)]
    if target and target.exists() and any(file.exists() and target.samefile(file) for file in located):
        raise DevcheckError(f"-o {target} is the saved run itself: give the report another name")
    run = folder.load(located[0]) if len(located) == 1 else folder.redacted(_merged(located))
    render = RENDERERS[form or _BY_SUFFIX.get(target.suffix if target else "", "md")]
    content = render(Redactor().run(run)).encode(errors="replace")  # redacted again, by this release's rules
    target.write_bytes(content) if target else sys.stdout.buffer.write(content)


def _merged(saved: list[Path]) -> Run:
    runs, job = [folder.load(each) for each in saved], _read_nodes([Peer(each.parent) for each in saved])
    outcomes = [run.outcome for run in runs if run.outcome]
    status = next((each.status for each in outcomes if each.status), 0)
    whole = outcome_of(job, diagnose(job, status).conclusions, status)
    # The rest only each node could see.
    whole.findings = whole.findings or [each for one in outcomes for each in one.findings if each.code == STALL.name]
    whole.gaps = list(dict.fromkeys(gap for each in outcomes for gap in each.gaps))
    whole.gpus = next((each.gpus for each in outcomes), whole.gpus)
    whole.tracebacks = [text for each in outcomes for text in each.tracebacks]
    whole.notices.insert(0, f"merged from the folders of {len(saved)} nodes")
    runs[0].outcome, runs[0].finished = whole, all(run.finished for run in runs)
    return runs[0]


def _read_nodes(peers: list[Peer]) -> Job:
    reader = Reader(job := Job())
    for peer in peers:
        peer.refresh()
        first = peers[0].manifest
        if not (first and peer.manifest and set(peer.manifest.meetings) & set(first.meetings)):
            raise DevcheckError(f"{peer.folder} is not from a node of the same job as the others: report it by itself")
        try:
            peer.read_into(reader)
        except (ValueError, LookupError, TypeError, msgspec.MsgspecError) as error:
            raise DevcheckError(f"the records in {peer.folder} are damaged: {error}") from None
        job.scripts.texts.update(peer.saved_scripts())
        job.scripts.folder = peer.manifest.folder.rstrip("/") + "/"
    is_split = len({(world.place, world.scope) for world in job.worlds}) < len(job.worlds)
    if is_split and not any(world.is_whole for world in job.worlds):
        raise DevcheckError("two of these folders hold the same rank: give one folder for each node of one job")
    return job
