"""The ranks that failed of themselves. They are explained by the same rules as those of a watched job."""

import re
import signal
from collections.abc import Sequence

from ...checks import wording
from ...checks.failures.crashes import by_cause
from ...checks.findings import Finding
from ...model.failures.deaths import Death
from ...model.failures.transport import blames_peer
from ...model.remains import Exit, Raised, Remains
from ...model.scripts import Scripts
from ...model.world import Process
from ...protocol.processes import ProcessRecord
from .quoting import quoted

_OF_THE_END = re.compile(
    r"^(KeyboardInterrupt|SystemExit|SignalException|ChildFailedError|CalledProcessError|Process(Raised|Exited)Exception)"
    r"|killed by signal: Terminated|inconsistent 0 params|^SIGTERMException"
    r"|^(ActorDied|RayActor|WorkerCrashed)Error"
)
_OF_A_MISMATCH = "Detected mismatch between"
_OF_THE_BACKEND = re.compile(r"^(RuntimeError|Dist\w+): ")
_REMOTE = re.compile(r"remote process exited|ncclSystemError|unhandled system error|Broken pipe")
_UNKNOWN = 10**9  # stands for a rank that the log does not name


def is_lost_connection(raised: Raised) -> bool:
    """Or a timeout. By the oldest error of its chain."""
    text = raised.failure.chain[-1][0]
    return bool(_OF_THE_BACKEND.match(text) and (blames_peer(text) or _REMOTE.search(text)))


def own_errors(remains: Remains) -> list[Raised]:
    def is_after_timeout(raised: Raised) -> bool:
        pending = remains.pending.get(-1 if raised.rank is None else raised.rank)
        return bool(pending and pending.quote.file == raised.quote.file and pending.quote.line <= raised.quote.line)

    errors = [each for each in remains.raised if not is_lost_connection(each) and not is_after_timeout(each)]
    errors = [each for each in errors if not _OF_THE_END.search(each.failure.chain[0][0])]
    errors = [each for each in errors if not (remains.pending and _OF_A_MISMATCH in each.failure.message)]
    named = [each for each in errors if each.rank is not None]
    return named or _with_ranks(errors, remains)


def _with_ranks(errors: list[Raised], remains: Remains) -> list[Raised]:
    """torchrun's summary names the ranks that have raised. If all errors are alike, they are theirs."""
    ranks = [each.rank for each in remains.exits if each.status == 1 and each.rank is not None]
    is_plain = len({each.failure.type for each in remains.raised}) == 1 and len(errors) == len(remains.raised)
    return [errors[0]._replace(rank=rank) for rank in ranks] if ranks and is_plain else errors


def _own_exits(remains: Remains) -> list[Exit]:
    """A watchdog aborts its process, and a rank that has raised exits with 1."""
    has_waited = remains.pending or remains.stuck_watchdogs or remains.network or remains.raised
    spoke = {each.rank for each in remains.raised} | remains.pending.keys()
    exits = [each for each in remains.exits if each.rank is None or each.rank not in spoke]
    exits = [each for each in exits if each.status not in (-signal.SIGTERM, -signal.SIGINT)]
    exits = [each for each in exits if each.status != -signal.SIGABRT or each.frames]  # its words may be unknown here
    if has_waited or remains.from_outside:
        exits = [each for each in exits if each.status not in (1, -signal.SIGABRT)]
    return [each for each in exits if each.rank is not None] or exits


def crashes(remains: Remains, scripts: Scripts) -> list[Finding]:
    causes: Sequence[Raised | Exit] = sorted(own_errors(remains), key=lambda each: each.quote[:2]) or _own_exits(
        remains
    )
    deaths, quotes = [], {}
    for at, each in enumerate(causes):
        process = Process(ProcessRecord(None), rank=_UNKNOWN if each.rank is None else each.rank)
        quotes[process] = each.quote
        how = (each.failure,) if isinstance(each, Raised) else (None, each.status, each.frames)
        deaths.append(Death(process, at, *how))
    waiters = sorted(remains.pending.keys() - {each.rank for each in causes})
    findings = []
    for conclusion in by_cause(deaths, waiters, scripts):
        finding, first = conclusion.finding, conclusion.death or deaths[0]
        finding.notes += quoted([quotes[first.process]])
        # A launcher's summary does not show which of these was first.
        alike = {each.process.rank or 0 for each in deaths if not each.failure and each.status == first.status}
        if others := alike - {*finding.blamed, _UNKNOWN}:
            finding.notes.append(f"{wording.ranks(others)} ended in the same way")
            finding.blamed = sorted(alike)
        finding.summary = finding.summary.replace(f"rank {_UNKNOWN}", "a rank")
        finding.notes += quoted(filter(None, [remains.out_of_memory])) * (
            quotes[first.process] != remains.out_of_memory
        )
        for ranks in (finding.blamed, *(site.ranks for site in finding.sites)):
            ranks[:] = [each for each in ranks if each != _UNKNOWN]
        finding.sites = [site for site in finding.sites if site.file]
        findings.append(finding)
    # NCCL's words may be found both in a traceback and by themselves.
    return list({(each.code, each.summary): each for each in reversed(findings)}.values())[::-1]
