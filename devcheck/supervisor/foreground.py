"""For a process that is devcheck's own: the signals that it receives, and whether the job has received them too."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from ..checks.outcome import Outcome
from ..sources.processes import has_signal
from .session import Session, spawn
from .tree import WholeTree, send

ENDING = {signal.SIGINT, signal.SIGTERM}
PASSED_ON = {signal.SIGUSR1, signal.SIGUSR2}  # schedulers announce a pre-emption with these
_HANDLED = ENDING | PASSED_ON | {signal.SIGCHLD}
_ECHO_S = 0.05  # `timeout` signals its child, then the whole group


class Received(NamedTuple):
    number: signal.Signals
    by_group: bool  # as from a terminal: everything in devcheck's process group has it already


class Foreground:
    """Signals stay blocked and are taken in the main loop, so none can interrupt the ending of a job."""

    def __init__(self) -> None:
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._start_witness()

    def _start_witness(self) -> None:
        """A process of the same group, which keeps signals pending. It ends with devcheck, at the end of its input."""
        source, self._lifeline = os.pipe()
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, source, 0), *quiet]
        self.witness = psutil.Process(os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions))
        os.close(source)

    def spawn(self, command: list[str], variables: dict[str, str], **options: object) -> int:
        return spawn(command, variables, setsigmask=self._original_mask, **options)

    def follow(self, session: Session) -> Outcome:
        """Polls it to its end, and gives it the signals that arrive."""
        while not session.poll():
            if (received := self.wait(session.pause_s)) is None:
                continue
            if isinstance(session.tree, WholeTree):
                session.tree.bystanders.add(self.witness)
            if received.number in ENDING:
                session.interrupt(received.number, received.by_group)
            elif not received.by_group:
                send([each for each in session.tree.processes() if each.pid in session.tree.roots], received.number)
        return session.outcome()

    def wait(self, seconds: float) -> Received | None:
        """Returns early when a child ends."""
        info = signal.sigtimedwait(_HANDLED, seconds)
        if info is None or info.si_signo not in ENDING | PASSED_ON:
            return None
        time.sleep(_ECHO_S)
        signal.sigtimedwait({info.si_signo}, 0)
        by_group = has_signal(self.witness, "ShdPnd", info.si_signo)
        if by_group:
            self._end_witness()
            self._start_witness()
        return Received(signal.Signals(info.si_signo), by_group)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """While no job runs, Ctrl-C may interrupt devcheck as it does any program."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_mask)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)

    def close(self) -> None:
        self._end_witness()
        while signal.sigtimedwait(_HANDLED, 0):  # the job that they were about is over
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_mask)

    def _end_witness(self) -> None:
        os.close(self._lifeline)
        if self.witness.is_running():
            self.witness.kill()
            self.witness.wait()
