"""`devcheck report DIR…`: the diagnosis of a job whose nodes each kept a folder of their own."""

from pathlib import Path

import msgspec

from ..diagnosis import coverage, timeline
from ..diagnosis.job import Job
from ..diagnosis.source import Sources
from ..diagnosis.verdict import diagnose
from ..errors import DevcheckError
from ..report.run import Outcome, Run
from . import folder
from .manifests import Peer, saved_sources


def merged(files: list[Path]) -> Run:
    runs, peers = [folder.load(each) for each in files], [Peer(each.parent) for each in files]
    job, sources = Job(), Sources()
    for peer in peers:
        peer.refresh()
        first = peers[0].manifest
        if not (first and peer.manifest and set(peer.manifest.meetings) & set(first.meetings)):
            raise DevcheckError(f"{peer.folder} is not from a node of the same job as the others: report it by itself")
        try:
            peer.read_into(job)
        except (msgspec.MsgspecError, LookupError) as error:
            raise DevcheckError(f"the records in {peer.folder} are damaged: {error}") from None
        saved_sources(peer, sources)
        sources.folder = peer.manifest.folder.rstrip("/") + "/"
    if len({world.place for world in job.worlds}) < len(job.worlds) and not any(
        len(w.ranks) == w.size for w in job.worlds
    ):
        raise DevcheckError("two of these folders hold the same rank: give one folder for each node of one job")
    outcomes = [run.outcome for run in runs if run.outcome]
    status = next((each.status for each in outcomes if each.status), 0)
    conclusions = diagnose(job, sources, status).conclusions
    stalls = [each for outcome in outcomes for each in outcome.findings if each.code == "stall"]
    runs[0].outcome = Outcome(
        findings=[each.finding for each in conclusions] or stalls,
        status=status,
        gaps=list(dict.fromkeys(gap for each in outcomes for gap in each.gaps)),
        notices=[f"merged from the folders of {len(files)} nodes", *coverage.remote_ranks(job)],
        gpus=next((each.gpus for each in outcomes), None) or Outcome().gpus,
        ranks=job.ranks,
        collectives=job.collectives,
        checked=coverage.checked(job),
        versions=job.versions,
        tracebacks=[text for each in outcomes for text in each.tracebacks],
        timeline=timeline.timeline(job, conclusions, sources),
        waits=timeline.waits(job, conclusions, sources),
    )
    runs[0].finished = all(run.finished for run in runs)
    return runs[0]
