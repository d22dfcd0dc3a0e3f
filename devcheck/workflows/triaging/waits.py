"""The waits go through the checks of a watched job. This adds the lines of the input that each finding rests on."""

from ...checks import wording
from ...checks.failures.timeouts import COLLECTIVE_TIMEOUT
from ...checks.findings import Finding
from ...checks.verdict import diagnose
from ...model.remains import Meeting, Quote, Remains
from .quoting import quoted

NEXT_RUN = (
    "give the logs of all nodes; for the next run, put `devcheck watch --` before the command, or set "
    "`TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_FR_DUMP_TEMP_FILE=SHARED/rank_` and give those files"
)


def findings(remains: Remains) -> list[Finding]:
    found = []
    for conclusion in diagnose(remains.job, status=1).conclusions:
        finding, at = conclusion.finding, conclusion.collective.sequence.group.name if conclusion.collective else 0
        finding.sites = [site for site in finding.sites if site.file]
        finding.notes += _evidence(finding, remains.meetings[int(at)], remains)
        if finding.code == COLLECTIVE_TIMEOUT.name and not finding.blamed:
            finding.summary, finding.help = f"{finding.summary}, and the input does not show for whom", NEXT_RUN
        found.append(finding)
    return found


def _evidence(finding: Finding, meeting: Meeting, remains: Remains) -> list[str]:
    proofs: dict[int, Quote] = {rank: each.quote for rank, each in remains.pending.items()}
    proofs |= {rank: quote for each in remains.meetings for rank, quote in each.absent.items() if quote} | proofs
    sides = [each.quote for _, each in wording.fold(meeting.waiters, lambda each: each.signature)]
    others = [each.first.quote for each in remains.meetings] * (not finding.blamed)
    notes = quoted([*sides, *(proofs[rank] for rank in finding.blamed if rank in proofs), *others])
    if unheard := [rank for rank in finding.blamed if rank not in proofs and rank not in remains.dumped]:
        notes.append(f"{wording.ranks(unheard)} left no {'dump' if remains.dumped else 'word of a timeout'}")
    return notes
