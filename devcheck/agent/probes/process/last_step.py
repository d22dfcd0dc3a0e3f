"""Under `--steps`, says when this process has taken that many. devcheck ends the job once every rank has."""

from __future__ import annotations

import collections
import os
import time
from typing import Any

from ....protocol import environment
from ....protocol.processes import LastStepRecord
from ...patching import after_import
from ...writing.journal import contained, journal

# So that the job ends at this step and no later one. Not for ever: a peer may need this rank to reach its own.
PAUSE_S = 2

_wanted = environment.number_in(os.environ, environment.STEPS)
_taken: collections.Counter[int] = collections.Counter()  # by optimizer
_reached: list[bool] = []


def install() -> None:
    if _wanted:
        after_import("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(_after_step))


@contained
def _after_step(optimizer: Any, *_: Any) -> None:
    _taken[id(optimizer)] += 1
    # A comparison goes on to the next step, for the evaluation that may come before that.
    if is_past(optimizer) and not os.environ.get(environment.SIDE):
        reach()


def is_past(optimizer: Any) -> bool:
    return _taken[id(optimizer)] >= (_wanted or 0)


def reach() -> None:
    if not _reached:
        _reached.append(True)
        journal.write(LastStepRecord())
        time.sleep(PAUSE_S)
