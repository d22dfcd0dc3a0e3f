"""An exception as a record."""

from __future__ import annotations

import dataclasses
import dis
import re
import sys
import traceback
from typing import Any

from ..frameworks.ownership import USER
from ..protocol.values import Failure, Frame, Origin
from . import hooks, stacks
from .patching import before
from .writing.journal import contained

MOST_MESSAGE, MOST_TRACEBACK = 2_000, 20_000
_PLAIN = (str, bytes, int, float, bool, type(None))

_from_replicas: dict[str, Failure] = {}


def chain(error: BaseException | None) -> list[BaseException]:
    """The exception and those that it was raised from or during, newest first."""
    errors: list[BaseException] = []
    while error is not None and not any(error is seen for seen in errors):
        errors.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return errors


def message(error: BaseException, is_fatal: bool = False) -> str:
    """The user's own `__str__` is run only for an error that ends the process, as Python is about to run it too."""
    if not is_fatal and not _is_plain(error):
        return " ".join(str(each) for each in error.args if type(each) in _PLAIN)[:MOST_MESSAGE]
    try:
        return str(error)[:MOST_MESSAGE]
    except Exception:  # a broken __str__ is the user's own affair
        return ""


def _is_plain(error: BaseException) -> bool:
    code = getattr(type(error).__str__, "__code__", None)
    return all(type(each) in _PLAIN for each in error.args) and not (code and stacks.is_users_file(code.co_filename))


def origin(error: BaseException) -> Origin:
    if type(error).__module__.startswith("torch"):
        return "torch"
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] != "RAISE_VARARGS":
        return "native"
    if stacks.owner(trace.tb_frame) == USER:
        return "program"
    module = stacks.module_of(trace.tb_frame)
    if module == "torch._utils":  # it raises again what a DataLoader's worker or a replica has raised
        return "package"
    return "torch" if module.partition(".")[0] in ("torch", "_devcheck") else "package"


def install(torch: Any) -> None:
    before(torch._utils.ExceptionWrapper, "__init__", _remember_replicas_error)


def _remember_replicas_error(_: Any, exc_info: Any = None, where: str = "") -> None:
    """DataParallel raises a new error in the main thread, without the replica's frames."""
    error = sys.exc_info()[1]
    if where.startswith("in replica") and error is not None:
        _from_replicas[where] = describe(error)


def describe(error: BaseException, is_fatal: bool = False) -> Failure:
    own = _describe(error, is_fatal)
    relayed = re.match(r"Caught \w+ (in replica \d+ on device \d+|in DataLoader worker process \d+)", own.message)
    if not relayed:
        return own
    if relayed[1] not in _from_replicas:
        return _from_worker(own, str(error.args[0]), relayed[1])
    original = _from_replicas[relayed[1]]
    frames = tuple(frame for frame in original.frames if stacks.is_users_file(frame.file))
    return dataclasses.replace(original, frames=frames + own.frames, traceback=own.traceback)


def _from_worker(own: Failure, text: str, where: str) -> Failure:
    """All that is left of an error in another process is its printed traceback."""
    printed = reversed(re.findall(r'^  File "(.*)", line (\d+), in (.*)$', text, re.MULTILINE))
    frames = tuple(Frame(file, int(line), function) for file, line, function in printed if stacks.is_users_file(file))
    said = re.findall(rf"^(?:\w+\.)*{own.type}: (.*)", text, re.MULTILINE)
    return dataclasses.replace(
        own, frames=frames + own.frames, message=f"{said[-1]} ({where})" if said else own.message
    )


def _describe(error: BaseException, is_fatal: bool) -> Failure:
    raised = list(traceback.walk_tb(error.__traceback__))[::-1]
    # An exception on its way up has not yet passed through the callers of the frame that holds it.
    callers = [(frame, None) for frame in stacks.walk(raised[-1][0].f_back)] if raised else []
    cause = error.__cause__ or error
    explanations = (contained(explain)(cause, message(cause)) for explain in hooks.explain_error)
    return Failure(
        type=type(error).__name__,
        message=message(error, is_fatal),
        frames=stacks.user_frames([*raised, *callers]),
        traceback="".join(map(_shortened, _printed(error, is_fatal)))[-MOST_TRACEBACK:],
        causes=tuple(f"{type(each).__name__}: {message(each, is_fatal)}" for each in chain(error)[1:]),
        origins=tuple(map(origin, chain(error))),
        misplaced=next(filter(None, explanations), None),
    )


def _printed(error: BaseException, is_fatal: bool) -> list[str]:
    if is_fatal or all(map(_is_plain, chain(error))):
        return traceback.format_exception(type(error), error, error.__traceback__)
    frames = traceback.format_tb(error.__traceback__)
    return ["Traceback (most recent call last):\n", *frames, f"{type(error).__name__}: {message(error)}\n"]


def _shortened(part: str) -> str:
    """Or a long message would push out the frames. It is cut between words, to leave no half of a secret."""
    if len(part) <= 2 * MOST_MESSAGE:
        return part
    start, end = part[:MOST_MESSAGE].rsplit(None, 1), part[-MOST_MESSAGE:].split(None, 1)
    return "".join([*start[:1], " … ", *end[1:]]).rstrip() + "\n"


def in_flight() -> Exception | None:
    """The error that the calling thread is handling or cleaning up after."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__
    return error if isinstance(error, Exception) and not isinstance(error, StopIteration) else None


def describe_in_flight() -> Failure | None:
    error = in_flight()
    return describe(error) if error else None
