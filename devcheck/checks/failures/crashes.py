"""`rank-crash`: the first rank to raise or die, told from those that it took with it."""

import itertools
import signal
from collections.abc import Iterator

from ...frameworks.registry import FRAMEWORKS
from ...model.failures.deaths import Death, death_of
from ...model.failures.emulation import lacks_gpu
from ...model.scripts import Scripts
from ...model.views import JobView, WorldView
from .. import wording
from ..findings import Code, Finding
from ..registry import CRASH_CAUSES, Conclusion, Stage, check, job_check

RANK_CRASH = Code("rank-crash", "error")

_SIGNAL_HELP = {
    signal.SIGKILL: "most often this is the out-of-memory killer: see `dmesg`, and the job's memory limit",
    signal.SIGSEGV: "native code crashed under this line: look at the extension or the arguments that it calls",
}
_REMEDIES = {phrase: remedy for each in FRAMEWORKS for phrase, remedy in each.crash_remedies.items()}


@check(
    Stage.FAILURE,
    supersedes=["disputed_members", "lasting_clashes", "clashes_passed", "crashes", "endless_waits", "timeouts"],
)
def unprinted_errors(view: WorldView) -> Iterator[Conclusion]:
    """The collective that goes wrong is only the one in which a rank cleans up after its error."""
    for conclusion in crashes(view) if view.hidden_errors else ():
        conclusion.collective, conclusion.rests_on_waits = view.troubled[0], not view.clashes and not view.deaths
        yield conclusion


@check(Stage.FAILURE, supersedes=["endless_waits"])
def crashes(view: WorldView) -> Iterator[Conclusion]:
    waiters = sorted(set(view.unanswered) - {each.process.assigned_rank for each in view.causes})
    return by_cause(view.causes, waiters, view.scripts)


@check(Stage.FAILURE, last_resort=True)
def unexplained_deaths(view: WorldView) -> Iterator[Conclusion]:
    """Every death looks like fallout, and nothing shows of what."""
    deaths = [death for death in view.deaths if not death.is_orderly] if view.is_over and not view.world.blind else []
    return by_cause(deaths[:1], [], view.scripts)


@job_check(Stage.FAILURE, last_resort=True)
def crashes_outside_worlds(view: JobView) -> Iterator[Conclusion]:
    """A failed command's torch processes that never joined a group."""
    loners = [each for each in view.loners if each.role.runs_torch or each.assigned_rank is not None]
    deaths = (
        [death for each in loners if not each.role.is_launcher and (death := death_of(each))] if view.status else []
    )
    return itertools.islice(by_cause([each for each in deaths if not each.is_orderly], [], view.scripts), 1)


def by_cause(deaths: list[Death], waiters: list[int], scripts: Scripts) -> Iterator[Conclusion]:
    """One conclusion for the ranks that died in the same way, the earliest first."""
    has_one_clock = len({death.process.node for death in deaths}) == 1
    ordered = sorted(
        deaths, key=lambda each: each.time if has_one_clock else (each.failure is None, each.process.assigned_rank)
    )
    alike: dict[object, list[Death]] = {}
    for death in ordered:
        cause = (death.failure.type, death.failure.frames[:1]) if death.failure else (death.status, death.frames[:1])
        # Once a rank is dead its launcher kills the others.
        if death.failure or not alike or (cause in alike and death.frames and death.status != -signal.SIGKILL):
            alike.setdefault(cause, []).append(death)
    for same in alike.values():
        explained = ((each.explain(same, scripts), each.supersedes) for each in CRASH_CAUSES)
        finding, supersedes = next((each for each in explained if each[0]), (None, ()))
        yield Conclusion(finding or _crash(same, waiters, scripts), death=same[0], supersedes=supersedes)


def _crash(deaths: list[Death], waiters: list[int], scripts: Scripts) -> Finding:
    first = deaths[0]
    who = [death.process.assigned_rank or 0 for death in deaths]
    notes = []
    if first.failure:
        summary = f"{wording.ranks(who)} raised {wording.headline(first.failure)}"
        help = "fix this error first: what the other ranks print after it is fallout"
        if not waiters:
            help = "fix this error; its whole traceback is in the report"
        help = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in first.failure.traceback), help)
        if lacks_gpu(first.failure):
            help = "this needs more GPUs than it found: run it on the CPU with `devcheck watch --virtual-gpus N -- …`"
        notes = [f"it follows {cause.splitlines()[0].removesuffix(': ')}" for cause in first.failure.causes[-1:]]
        frames, label = first.failure.frames, f"raised {first.failure.type}"
    else:
        how, help = _ending(first.status)
        if first.process.ending.is_killed_by_job:
            how, help = (
                "was killed by its own job",
                "see why its launcher or parent sent SIGKILL: it was not for memory",
            )
        summary = f"{wording.ranks(who)} {how.replace('was ', 'were ') if len(set(who)) > 1 else how}"
        frames, exact = (
            first.frames,
            first.process.ending.exit or (first.process.ending.end and first.process.ending.end.frames),
        )
        label = "ended here" if exact else "was last seen here"
    if first.hidden_by:
        notes.append(
            f"the error is never printed, because cleaning up after it waits in {wording.activity(first.hidden_by)}"
        )
        help = "fix this error, and keep collectives out of `finally` and `except`: the other ranks are elsewhere"
    if waiters:
        notes.append(f"{wording.ranks(waiters)} could not go on without it")
    return RANK_CRASH(summary, help, [scripts.site(who, frames, label)], notes, blamed=who)


def _ending(status: int | None) -> tuple[str, str]:
    if status is None:
        return "died without an exception", _SIGNAL_HELP[signal.SIGKILL]
    if status > 0:
        return f"exited with status {status}", "let every rank take the same way out, or fix what made this one leave"
    known = signal.Signals(-status) if -status in set(signal.Signals) else None
    help = _SIGNAL_HELP.get(known or signal.SIGTERM, "see what this rank printed last, and what sent the signal")
    return f"was killed by {known.name if known else f'signal {-status}'}", help
