"""Python's tracebacks, out of the interleaved lines of many processes."""

import re
from dataclasses import dataclass, field

from ...frameworks.ownership import USER, owner_of
from ...model.failures.transport import blames_peer
from ...model.remains import Quote
from ...protocol.values import Failure, Frame, Origin, Stack

MOST_LINES, MOST_MESSAGE_LINES, MOST_KEPT = 400, 12, 5_000
START = "Traceback (most recent call last):"
RELAYING = ("ChildFailedError", "SignalException")  # how a launcher says that its job has ended

_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in (\S{1,200})')
_START = re.compile(r"(?P<boxed>╭─+ )?Traceback \(most recent call last\)(?(boxed) ─|:)")  # rich draws a box
_BOXED_FRAME = re.compile(r" *(\S{1,500}\.py):(\d{1,9}) in (\S{1,200})$")
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")  # functions that nothing calls
_EXCEPTION = re.compile(r"((?:\w[\w.]{0,200}\.|(?=[A-Z_]))\w{1,200})(?:: ?(.*)|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_HANDLED = re.compile(r"Exception ignored|Exception in thread|--- Logging error")
_SPAWNED = re.compile(r"-- Process (\d{1,7}) terminated with the following error")
_LOGGED = re.compile(r"\[[EWF]\d* |[EWI]\d{4} |(ERROR|WARNING|INFO):|\[\d{4}-\d\d-\d\d ")
_OF_A_LAUNCHER = re.compile(r"/distributed/(launcher|elastic/agent)/|/accelerate/commands/")


def frame_in(text: str) -> Frame | None:
    match = _FRAME.search(text) if 'File "' in text else _BOXED_FRAME.match(text)
    return Frame(match[1], int(match[2]), match[3]) if match else None


def users(frames: Stack) -> Stack:
    return tuple(dict.fromkeys(each for each in frames if owner_of(each.file) == USER))


@dataclass
class Traceback:
    rank: int | None
    is_uncaught: bool  # torch puts the rank before the lines of such a one
    prefix: re.Pattern[str]
    is_boxed: bool = False
    cause: "Traceback | None" = None
    lines: list[str] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)  # outermost first
    type: str = ""
    message: list[str] = field(default_factory=list)
    quote: Quote = Quote("", 0, "")
    is_closed: bool = False

    @property
    def is_of_a_launcher(self) -> bool:
        is_launchers = self.type in RELAYING or any(_OF_A_LAUNCHER.search(each.file) for each in self.frames)
        return self.rank is None and is_launchers

    @property
    def reaches_top(self) -> bool:
        """One that is caught begins at the function that has caught it. A box may leave frames out."""
        return self.is_boxed or any(each.function in _OUTERMOST for each in self.frames[:1])

    def failure(self) -> Failure:
        earlier = self.cause.failure() if self.cause else None
        if earlier and blames_peer(" ".join(self.message)):  # cleaning up after an error has met a closed connection
            return earlier
        causes = (f"{earlier.type}: {earlier.message}", *earlier.causes) if earlier else ()
        frames, text = users(tuple(self.frames[::-1])), "\n".join([START, *self.lines])
        origins = (self._origin(), *(earlier.origins if earlier else ()))
        return Failure(self.type, "\n".join(self.message).strip(), frames, text, causes, origins=origins)

    def _origin(self) -> Origin:
        """The program's own messages decide nothing. Python prints the statement that has raised."""
        last = max((at for at, line in enumerate(self.lines) if frame_in(line)), default=0)
        is_raised = any(line.lstrip().startswith(("raise ", "assert ")) for line in self.lines[last + 1 : last + 2])
        return "program" if is_raised and users(tuple(self.frames[-1:])) else "native"


class Tracebacks:
    """A stream is whatever tells one process's lines from another's, such as its rank."""

    def __init__(self) -> None:
        self.found: list[Traceback] = []
        self._latest: dict[object, Traceback] = {}
        self._before: dict[object, str] = {}  # the last line that was not empty

    def take(self, stream: object, rank: int | None, body: str, quote: Quote) -> None:
        """`body` follows torch's prefix, where there is a `rank`."""
        starts = _START.search(body, 0, 4000) if "Traceback" in body else None
        prefix = body[: starts.start()] if starts else ""
        latest, before = self._latest.get(stream), self._before.get(stream, "")
        if len(body) > 12:
            self._before[stream] = body
        if not starts or prefix.endswith("Original "):
            if latest and not latest.is_closed:
                self._continue(latest, body[match.end() :] if (match := latest.prefix.match(body)) else body, quote)
            return
        if latest and not latest.is_closed and not latest.type and rank is None:  # two ranks print at once
            return
        spawned, is_chained = _SPAWNED.search(before), self.is_chained(stream, before)
        shape = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", prefix[:200]))))
        is_uncaught = bool(spawned) or rank is not None or "Error executing job" in before  # as Hydra says
        begun = Traceback(int(spawned[1]) if spawned else rank, is_uncaught, shape, bool(starts["boxed"]))
        self._latest[stream] = begun
        if is_chained and latest and self.found and latest.type:
            begun.cause = latest if not (latest.cause and latest.cause.cause) else latest.cause.cause
            self.found[-50:] = [each for each in self.found[-50:] if each is not latest]
        if not _HANDLED.search(before) and not (rank is not None and prefix.strip()):  # or a logger has printed it
            self.found.append(begun)
        if len(self.found) > 2 * MOST_KEPT:
            del self.found[:MOST_KEPT]

    def is_chained(self, stream: object, before: str | None = None) -> bool:
        return any(each in (self._before.get(stream, "") if before is None else before) for each in _CHAINED)

    def _continue(self, traceback: Traceback, text: str, quote: Quote) -> None:
        if traceback.type and traceback.message[0].startswith("Caught "):  # a worker's own traceback follows
            traceback.frames += filter(None, [frame_in(text)])
            if text.startswith(f"{traceback.type}: "):
                traceback.message, traceback.quote = [text.partition(": ")[2]], quote
        elif traceback.type:
            is_over = _LOGGED.match(text) or text.startswith(_CHAINED) or len(traceback.message) > MOST_MESSAGE_LINES
            traceback.is_closed = bool(is_over)
            traceback.message += [text] * (not is_over)
        elif frame := frame_in(text):
            traceback.frames.append(frame)
        elif not _LOGGED.match(text) and traceback.frames and (match := _EXCEPTION.match(text)):
            traceback.type, traceback.message, traceback.quote = match[1].rpartition(".")[2], [match[2] or ""], quote
        traceback.lines += [text] * (not traceback.is_closed)
        traceback.is_closed |= len(traceback.lines) > MOST_LINES
