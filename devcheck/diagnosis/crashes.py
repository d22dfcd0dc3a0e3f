"""`rank-crash`: the first rank to raise or die, told from those that it took with it."""

import signal
from typing import NamedTuple

from . import wording
from .emulation import lacks_gpu
from .findings import Finding, finding
from .records import Failure, Stack
from .source import Sources
from .transport import is_from_backend, is_transport_error
from .world import Process

_RELAYED = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "SignalException")
_ASKED_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)
_SIGNAL_HELP = {
    signal.SIGKILL: "most often this is the out-of-memory killer: see `dmesg`, and the job's memory limit",
    signal.SIGSEGV: "native code crashed under this line: look at the extension or the arguments that it calls",
}
# Errors of data-parallel training whose remedy is not in their first line, by a phrase of their traceback.
_REMEDIES = {
    "parameters that were not used in producing": (
        "use every parameter in every step's loss, freeze those that are not, or set `find_unused_parameters=True`"
    ),
    "Expected to mark a variable ready only once": (
        "run one `backward()` for each forward, and checkpoint activations with `use_reentrant=False`"
    ),
    "Caught StopIteration in replica": "a DataParallel replica has no `parameters()`: take the device from an input",
}


class Death(NamedTuple):
    process: Process
    time: float
    failure: Failure | None = None
    status: int | None = None
    frames: Stack = ()
    hidden_by: str = ""  # the collective that keeps the exception from being printed

    @property
    def is_transport_error(self) -> bool:
        return self.failure is not None and is_transport_error(self.failure)

    @property
    def is_orderly(self) -> bool:
        """An exit or a request to end, which is no fault unless it leaves others waiting."""
        return self.failure is None and (self.status is None or self.status > 0 or -self.status in _ASKED_TO_END)


def death_of(process: Process) -> Death | None:
    ending, status = process.exit or process.end, process.status
    if process.crash:
        failure = process.crash.failure
        # The first exception is the cause, when cleaning up after it raised another.
        earlier = process.unwound
        if earlier and f"{earlier.type}: {earlier.message}" in failure.causes and is_from_backend(*failure.chain[0]):
            failure = earlier
        return None if failure.type in _RELAYED else Death(process, process.crash.time, failure)
    if process.exit:
        # gloo may abort while Python tears down, after the program's last line.
        failed = status is not None and status > 0
        return (
            Death(process, process.exit.time, process.exit.unwinding, status, process.exit.frames) if failed else None
        )
    if ending and process.end and status != 0:
        last_seen = process.end.frames or (process.state.frames if process.state else ())
        return Death(process, ending.time, None, status, last_seen)
    return None


def crash_finding(deaths: list[Death], waiters: list[int], sources: Sources) -> Finding:
    """One finding for ranks that died in the same way."""
    first = deaths[0]
    who = [death.process.seat or 0 for death in deaths]
    notes = []
    if first.failure:
        summary = f"{wording.ranks(who)} raised {headline(first.failure)}"
        help = "fix this error first: what the other ranks print after it is fallout"
        if not waiters:
            help = "fix this error; its whole traceback is in the report"
        help = next((remedy for phrase, remedy in _REMEDIES.items() if phrase in first.failure.traceback), help)
        if lacks_gpu(first.failure):
            help = "this needs more GPUs than it found: run it on the CPU with `devcheck watch --virtual-gpus N -- …`"
        notes = [f"it follows {cause.splitlines()[0]}" for cause in first.failure.causes[-1:]]
        frames, label = first.failure.frames, f"raised {first.failure.type}"
    else:
        how, help = _ending(first.status)
        summary = f"{wording.ranks(who)} {how.replace('was ', 'were ') if len(set(who)) > 1 else how}"
        frames, exact = first.frames, first.process.exit or (first.process.end and first.process.end.frames)
        label = "ended here" if exact else "was last seen here"
    if first.hidden_by:
        notes.append(f"the error is never printed, because cleaning up after it waits in {first.hidden_by}")
        help = "fix this error, and keep collectives out of `finally` and `except`: the other ranks are elsewhere"
    if waiters:
        notes.append(f"{wording.ranks(waiters)} could not go on without it")
    return finding("rank-crash", summary, help, [sources.site(who, frames, label)], notes, blamed=who)


def headline(failure: Failure) -> str:
    first_line = failure.message.strip().partition("\n")[0]
    text = first_line if len(first_line) <= 200 else first_line[:200] + "…"
    return f"{failure.type}: {text}" if text else failure.type


def _ending(status: int | None) -> tuple[str, str]:
    if status is None:
        return "died without an exception", _SIGNAL_HELP[signal.SIGKILL]
    if status > 0:
        return f"exited with status {status}", "let every rank take the same way out, or fix what made this one leave"
    known = signal.Signals(-status) if -status in set(signal.Signals) else None
    help = _SIGNAL_HELP.get(known or signal.SIGTERM, "see what this rank printed last, and what sent the signal")
    return f"was killed by {known.name if known else f'signal {-status}'}", help
