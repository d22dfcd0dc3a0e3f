"""Puts the causes in order, and says what is missing where the input supports none."""

import re

from ...checks import wording
from ...checks.collectives.mismatches import COLLECTIVE_MISMATCH
from ...checks.failures.timeouts import COLLECTIVE_TIMEOUT, NETWORK_HELP, TRANSPORT_FAILURE
from ...checks.findings import Finding
from ...checks.outcome import Outcome, RankText
from ...model.remains import Quote, Remains
from ...model.scripts import Scripts
from . import deaths, waits
from .quoting import quoted

MOST_FINDINGS = 5
_UNEQUAL_SIZES = re.compile(r"enforce fail at .*gloo/.*(Length|length|nbytes)")
_UNKNOWN = "nothing is known"


def outcome_of(remains: Remains) -> Outcome:
    findings, states = _findings(remains, Scripts()), _states(remains)
    ranks = [rank for rank, state in states.items() if state != _UNKNOWN]
    outcome = Outcome(findings=findings[:MOST_FINDINGS], notices=remains.notices, ranks=len(ranks))
    waiters = remains.pending.keys() | {each.rank for each in remains.raised if deaths.is_lost_connection(each)}
    if findings and findings[0].blamed and (misled := remains.root_causes & waiters - set(findings[0].blamed)):
        findings[0].notes.append(f'the launcher\'s "Root Cause" names {wording.ranks(misled)}, which is only fallout')
    if remains.dumped and (missing := set(range(remains.size or 0)) - remains.dumped):
        outcome.notices.append(f"there is no dump of {wording.ranks(missing)}")
    if not findings:
        outcome.gaps = _unexplained(remains)
        outcome.notices += ["the input shows no failure; a job that still hangs needs `devcheck attach`"] * (
            not outcome.gaps
        )
    texts = {
        each.rank: each.failure.traceback for each in remains.raised if each.rank is not None and each.failure.traceback
    }
    outcome.tracebacks = [RankText(*each) for each in wording.fold(texts, str)[:MOST_FINDINGS]]
    outcome.states = [RankText(*each) for each in sorted(wording.fold(states, str))]
    return outcome


def _findings(remains: Remains, scripts: Scripts) -> list[Finding]:
    if refused := _refused_by_gloo(remains, scripts):
        return [refused]
    if crashes := deaths.crashes(remains, scripts):
        return crashes
    found = waits.findings(remains)
    is_mismatch = any(each.code == COLLECTIVE_MISMATCH.name for each in found)
    if len(remains.network.keys() - {""}) > 1 and not is_mismatch:  # if one side alone complains, the other may be dead
        kind = "ncclSystemError" if "System" in str(remains.network.get("")) else "ncclRemoteError"
        summary = f"the network failed on several nodes ({kind}), and no rank had ended before"
        return [TRANSPORT_FAILURE(summary, NETWORK_HELP, [], quoted(remains.network.values()), blamed=[])]
    return found or _raised_timeout(remains, scripts)


def _refused_by_gloo(remains: Remains, scripts: Scripts) -> Finding | None:
    """The rank that notices need not be the one that differs."""
    errors = deaths.own_errors(remains)
    if not errors or not all(_UNEQUAL_SIZES.search(each.failure.message) for each in errors):
        return None
    site = scripts.site([each.rank for each in errors if each.rank is not None], errors[0].failure.frames)
    summary, help = "gloo met other sizes than it was told to expect", "give every rank matching shapes and splits"
    return COLLECTIVE_MISMATCH(summary, help, [site] * bool(site.file), quoted([errors[0].quote]), blamed=[])


def _raised_timeout(remains: Remains, scripts: Scripts) -> list[Finding]:
    """gloo and the store raise theirs, with no number of an operation."""
    lost = list(filter(deaths.is_lost_connection, remains.raised))
    expired = [each for each in lost if any(word in each.failure.message.lower() for word in ("timed out", "timeout"))]
    late = {rank: quote for rank, quote in remains.named_late.items() if all(rank != each.rank for each in expired)}
    if not (waiters := expired or (lost if late else [])):
        return []
    ranks = [each.rank for each in waiters if each.rank is not None]
    who, site = (
        wording.ranks(ranks) if ranks else "a rank",
        scripts.site(ranks, waiters[0].failure.frames, "waited here"),
    )
    summary = f"{who} waited " + (f"for {wording.ranks(late)}, which never came" if late else "until the timeout")
    summary += ", and the input does not show for whom" * (not late)
    notes = quoted([waiters[0].quote, *late.values()])
    return [COLLECTIVE_TIMEOUT(summary, waits.NEXT_RUN, [site] * bool(site.file), notes, blamed=late)]


def _unexplained(remains: Remains) -> list[str]:
    lost = [each.quote for each in remains.raised if deaths.is_lost_connection(each)] or list(remains.network.values())
    signs: dict[str, list[Quote]] = {
        "NCCL's watchdog was stuck, which names no operation and no culprit": remains.stuck_watchdogs,
        "ranks lost their connection to a peer, and the input does not show why": lost,
        "the job was ended from outside, and the input shows no fault before that": list(
            filter(None, [remains.from_outside])
        ),
        "the job failed, and the input does not show why": [each.quote for each in remains.raised]
        + [each.quote for each in remains.exits]
        + [each.quote for each in remains.pending.values()],
        "this error may have ended the job, and no rank is seen to fail": remains.unclear[::-1],
    }
    told = [f"{text} ({quoted([quotes[0]])[0]})" for text, quotes in signs.items() if quotes]
    return [told[0], waits.NEXT_RUN] if told else []


def _states(remains: Remains) -> dict[int, str]:
    """Later ones say more."""
    states = dict.fromkeys(range(min(remains.size or 0, 10**5)), _UNKNOWN)
    states |= dict.fromkeys(remains.heard, "no failure or wait is shown") | dict.fromkeys(
        remains.dumped, "waited in nothing"
    )
    states |= {each.rank: f"ended with status {each.status}" for each in remains.exits if each.rank is not None}
    for each in remains.raised:
        text = "lost a peer, or waited for one" if deaths.is_lost_connection(each) else f"raised {each.failure.type}"
        states |= {} if each.rank is None else {each.rank: text}
    states |= {
        rank: f"waited in {each.name or 'a collective'}" + f", number {each.number}" * bool(each.number)
        for rank, each in remains.pending.items()
    }
    return states
