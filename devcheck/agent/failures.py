"""An exception as a record."""

from __future__ import annotations

import re
import sys
import traceback
from typing import Any

from . import placement, stacks
from .journal import contained
from .patching import before

MOST_MESSAGE, MOST_TRACEBACK = 2_000, 20_000

_from_replicas: dict[str, dict[str, Any]] = {}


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


def install(torch: Any) -> None:
    before(torch._utils.ExceptionWrapper, "__init__", _remember_replicas_error)


def _remember_replicas_error(_: Any, exc_info: Any = None, where: str = "") -> None:
    """DataParallel raises a new error in the main thread, without the replica's frames."""
    error = sys.exc_info()[1]
    if where.startswith("in replica") and error is not None:
        _from_replicas[where] = describe(error)


def describe(error: BaseException) -> dict[str, Any]:
    relayed = re.match(r"Caught \w+ (in replica \d+ on device \d+|in DataLoader worker process \d+)", message(error))
    own = _describe(error)
    if not relayed:
        return own
    if relayed[1] not in _from_replicas:
        return _from_worker(own, str(error.args[0]), relayed[1])
    original = _from_replicas[relayed[1]]
    frames = [frame for frame in original["frames"] if stacks.is_users_file(frame[0])] + own["frames"]
    return {**original, "frames": frames, "traceback": own["traceback"]}


def _from_worker(own: dict[str, Any], text: str, where: str) -> dict[str, Any]:
    """All that is left of an error in another process is its printed traceback."""
    printed = re.findall(r'^  File "(.*)", line (\d+), in (.*)$', text, re.MULTILINE)
    frames = [(file, int(line), function) for file, line, function in reversed(printed) if stacks.is_users_file(file)]
    said = re.findall(rf"^(?:\w+\.)*{own['type']}: (.*)", text, re.MULTILINE)
    return {**own, "frames": frames + own["frames"], "message": f"{said[-1]} ({where})" if said else own["message"]}


def _describe(error: BaseException) -> dict[str, Any]:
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
        "misplaced": contained(placement.explain)(error.__cause__ or error),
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
