"""How a process has died."""

import signal
from typing import NamedTuple

from ...protocol.values import Failure, Stack
from ..matching import Call
from ..world import Process
from .transport import is_from_backend, is_transport_error

_RELAYED = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError", "SignalException")
_ASKED_TO_END = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)


class Death(NamedTuple):
    process: Process
    time: float
    failure: Failure | None = None
    status: int | None = None
    frames: Stack = ()
    hidden_by: Call | None = None  # the collective that keeps the exception from being printed

    @property
    def is_transport_error(self) -> bool:
        return self.failure is not None and is_transport_error(self.failure)

    @property
    def is_orderly(self) -> bool:
        """An exit or a request to end, which is no fault unless it leaves others waiting."""
        return self.failure is None and (self.status is None or self.status > 0 or -self.status in _ASKED_TO_END)


def death_of(process: Process) -> Death | None:
    ending, status = process.ending.exit or process.ending.end, process.status
    if process.ending.crash:
        failure = process.ending.crash.failure
        # The first exception is the cause, when cleaning up after it raised another.
        earlier = process.trouble.unwound
        if earlier and f"{earlier.type}: {earlier.message}" in failure.causes and is_from_backend(*failure.chain[0]):
            failure = earlier
        return None if failure.type in _RELAYED else Death(process, process.ending.crash.time, failure)
    if process.ending.exit:
        # gloo may abort while Python tears down, after the program's last line.
        failed = status is not None and status > 0
        return (
            Death(process, process.ending.exit.time, process.ending.exit.unwinding, status, process.ending.exit.frames)
            if failed
            else None
        )
    if ending and process.ending.end and status != 0:
        last_seen = process.ending.end.frames or (process.state.frames if process.state else ())
        return Death(process, ending.time, None, status, last_seen)
    return None
