"""An exception as a record."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from . import stacks

MOST_MESSAGE, MOST_TRACEBACK = 2_000, 20_000


def chain(error: BaseException | None) -> list[BaseException]:
    """The exception and those that it was raised from or during, newest first."""
    errors: list[BaseException] = []
    while error is not None and not any(error is seen for seen in errors):
        errors.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return errors


def message(error: BaseException) -> str:
    try:
        return str(error)[:MOST_MESSAGE]
    except Exception:  # a broken __str__ is the user's own affair
        return ""


def describe(error: BaseException) -> dict[str, Any]:
    raised = list(traceback.walk_tb(error.__traceback__))[::-1]
    # An exception on its way up has not yet passed through the callers of the frame that holds it.
    callers = [(frame, None) for frame in stacks.walk(raised[-1][0].f_back)] if raised else []
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return {
        "type": type(error).__name__,
        "message": message(error),
        "frames": stacks.user_frames([*raised, *callers]),
        "traceback": text[-MOST_TRACEBACK:],
        "causes": [f"{type(cause).__name__}: {message(cause)}" for cause in chain(error)[1:]],
    }


def in_flight() -> Exception | None:
    """The error that the calling thread is handling or cleaning up after."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__
    return error if isinstance(error, Exception) and not isinstance(error, StopIteration) else None


def describe_in_flight() -> dict[str, Any] | None:
    error = in_flight()
    return describe(error) if error else None
