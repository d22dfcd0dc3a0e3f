"""What torch, NCCL, launchers and Slurm say in a log. They are matched by their words, never by their release."""

import re
import signal
from collections.abc import Callable, Iterable

from ...model.matching import REAL_NCCL, Call, conflict
from ...model.remains import DEFAULT_GROUP, Exit, Pending, Progress, Quote, Raised, Remains
from ...protocol.values import CallSite, Failure, Frame
from .records import signature_of
from .tracebacks import RELAYING, START, Traceback, Tracebacks, frame_in, users

# A traceback without a rank has ended its process only if a launcher says so this soon, or if the log ends with it.
NEAR_LINES, LAST_LINES = 60, 7
MOST_QUOTES = 100

_N = r"(-?\d{1,18})"
_RANK = re.compile(r"\[rank(\d{1,7})\]: ?")
_STREAM = re.compile(r"^ *\d{1,6}: |\[default\d+\]:|pid=\d+|\[\d+,\d+\]<")
_GROUP = re.compile(r"\[PG (?:ID \d+ PG )?(GUID )?(\w+) ?(\(default_pg\))?[^\]]{0,200}?Rank (\d{1,7})\]")
_SIZE = re.compile(
    r"(?:world[_ ]size['\"]?\s?[=:]?|Num processes:|MEMBER: \d+/|rank \d+ of) ?(\d{1,7})\b(?!\.\d)", re.IGNORECASE
)
_FIRST_TIMEOUT = re.compile(r"\[E[^\]]*\] \[[^\]]*\] +Watchdog caught")
_BY_A_LAUNCHER = {-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}

Handler = Callable[["Log", re.Match[str]], None]
_HANDLERS: list[tuple[str, re.Pattern[str], Handler]] = []


def _on(word: str, pattern: str = "") -> Callable[[Handler], Handler]:
    """`word` is looked for first, as that is cheaper."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.append((word, re.compile(pattern or re.escape(word)), handler))
        return handler

    return register


class Log:
    """One file. Only its last attempt counts."""

    def __init__(self, name: str, own_rank: int | None) -> None:
        self._name, self._own_rank = name, own_rank
        self.rank: int | None = None  # of the present line
        self.quote = Quote(name, 0, "")
        self.attempts, self.sizes = 0, set[int]()
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.attempts += 1
        self.remains, self.tracebacks = Remains(), Tracebacks()
        self.unprefixed: dict[int, Pending] = {}  # before torch 2.2, by the rank in the group
        self.failed_at: list[Exit] = []  # a launcher's first words, which give no global rank
        self.ended_at: list[int] = []  # the lines at which srun reports a failed task
        self.forced: set[str] = set()  # the PIDs that a launcher has killed
        self.listed: int | None = None  # the rank that torchrun's summary is at
        self.is_root_cause = self.has_summary = False
        self.stack_of: Pending | None = None
        self.fatal_frames: list[Frame] = []
        self.fatal_at = -NEAR_LINES
        self._dead: set[int] = set()

    def read(self, lines: Iterable[tuple[int, str]]) -> Remains:
        for number, line in lines:
            prefixes = list(_RANK.finditer(line)) if "[rank" in line else []
            ends = [each.start() for each in prefixes[1:]]
            for prefix, end in zip(prefixes, [*ends, len(line)], strict=False):  # two ranks may share a line
                self._take(number, int(prefix[1]), line[prefix.end() : end])
            if not prefixes:
                self._take(number, None, line)
        return self._finish()

    def _take(self, number: int, rank: int | None, body: str) -> None:
        self.rank = self._own_rank if rank is None else rank
        self.quote = Quote(self._name, number, f"[rank{rank}]: " * (rank is not None) + body[:2000])
        if rank in self._dead and self._fails_anew(rank, body):
            self.begin_attempt()
        stream = tuple(_STREAM.findall(body, 0, 200)) if rank is None else rank
        self.tracebacks.take(stream, rank, body, self.quote)
        self.remains.heard.update([] if self.rank is None else [self.rank])
        self.sizes.update(int(each) for each in _SIZE.findall(body, 0, 2000) if len(self.sizes) < MOST_QUOTES)
        if number < self.fatal_at + NEAR_LINES and (frame := frame_in(body)) and ", in " not in body:
            self.fatal_frames.append(frame)
        for word, pattern, handler in _HANDLERS:
            if word in body and (match := pattern.search(body, 0, 4000)):
                handler(self, match)

    def _fails_anew(self, rank: int | None, body: str) -> bool:
        """A rank that has timed out may still raise, or repeat itself, after another node's launcher has ended."""
        if rank in self.remains.pending:
            return bool(_FIRST_TIMEOUT.match(body))
        return body.startswith(START) and not self.tracebacks.is_chained(rank) or bool(_FIRST_TIMEOUT.match(body))

    def note_deaths(self) -> None:
        crashed = {each.rank for each in self.tracebacks.found[-MOST_QUOTES:] if each.rank is not None and each.type}
        self._dead = self._dead or crashed | self.remains.pending.keys()

    def _has_gone_on(self) -> bool:
        """torchrun ends with a summary, unless it restarts the ranks."""
        if self.has_summary or not self.failed_at or "exitcode" not in self.failed_at[-1].quote.text:
            return False
        troubles: list[Traceback | Pending] = [
            *self.tracebacks.found[-1:],
            *self.remains.pending.values(),
            *self.unprefixed.values(),
        ]
        line = self.failed_at[-1].quote.line
        return self.quote.line > line + NEAR_LINES and all(each.quote.line < line for each in troubles)

    def _is_fatal(self, traceback: Traceback) -> bool:
        line, is_in_users_code = traceback.quote.line, bool(users(tuple(traceback.frames)))
        if traceback.is_uncaught or not (traceback.reaches_top or is_in_users_code):
            return traceback.is_uncaught
        endings = [*self.ended_at, *(each.quote.line for each in [*self.failed_at, *self.remains.exits])]
        ends_the_log = self.quote.line - line <= LAST_LINES * traceback.reaches_top
        return ends_the_log or any(0 <= each - line < NEAR_LINES for each in endings)

    def _finish(self) -> Remains:
        remains = self.remains
        remains.pending = remains.pending or self.unprefixed
        remains.size = max(self.sizes) if len(self.sizes) == 1 else None
        if self._has_gone_on():
            notice = f"{self._name}:{self.failed_at[-1].quote.line}: a rank failed here, and the job went on"
            return Remains(remains.size, remains.heard, notices=[notice])
        for each in (each for each in self.tracebacks.found if each.type):
            if each.is_of_a_launcher:
                remains.unclear += [each.quote] * (each.type not in RELAYING)
            elif self._is_fatal(each):
                rank = self._own_rank if each.rank is None else each.rank
                remains.raised.append(Raised(rank, each.failure(), each.quote))
            elif each.reaches_top and self.quote.line - each.quote.line < NEAR_LINES:
                remains.unclear.append(each.quote)
        remains.exits += [] if self.has_summary else self.failed_at
        if signalled := remains.from_outside:  # what follows is its doing
            remains.raised = [each for each in remains.raised if each.quote.line < signalled.line]
            remains.exits = [
                each
                for each in remains.exits
                if each.quote.line < signalled.line or each.quote is remains.out_of_memory
            ]
        remains.exits = [each._replace(frames=users(tuple(self.fatal_frames))) for each in remains.exits]
        remains.notices += [f"{self._name} has {self.attempts} attempts, and this is about the last"] * (
            self.attempts > 1
        )
        return remains

    def wait(self, group_rank: int, pending: Pending) -> None:
        """Only a rank's first timeout says where it stood."""
        pending.group_rank = group_rank
        if self.rank is None:
            self.unprefixed.setdefault(group_rank, pending)
        else:
            self.remains.pending.setdefault(self.rank, pending)


def _group_in(text: str) -> str:
    match = _GROUP.search(text)
    return "" if not match else DEFAULT_GROUP if match[3] else match[2] if match[1] else f"id {match[2]}"


@_on(
    "WorkNCCL(",
    r"Rank (\d{1,7})\] +Watchdog caught[^(]{0,80}\("
    rf"(?:SeqNum={_N}, )?OpType=(\w+)(?:, NumelIn={_N}, NumelOut={_N})?(?:, Timeout\(ms\)={_N})?",
)
def _timeout(log: Log, match: re.Match[str]) -> None:
    group_rank, number, operation, given, taken, timeout_ms = match.groups()
    signature = signature_of(operation, int(given or 0), timeout_ms=int(timeout_ms or 0))
    pending = Pending(log.quote, operation, int(number or 0), signature, _group_in(log.quote.text))
    if "ALLGATHER" in operation and given and int(given) > 0 and int(taken) % int(given) == 0:
        pending.group_size = int(taken) // int(given)
    log.wait(int(group_rank), pending)


@_on("Aborting process due to", r"Aborting process due to timeout on rank (\d{1,7})()")
@_on("[TC][rank=", r"\[TC\]\[rank=(\d{1,7})\]\[name=(\w*)\] (?:Operation timed out|Aborting .* due to timeout)")
def _timeout_in_nccl2(log: Log, match: re.Match[str]) -> None:
    """It names no operation."""
    log.wait(int(match[1]), Pending(log.quote, "", 0, signature_of(""), match[2]))


@_on("last completed", rf"(?i:l)ast enqueued (?:NCCL )?work: {_N},.{{0,80}}?last completed (?:NCCL )?work: {_N}")
def _counters(log: Log, match: re.Match[str]) -> None:
    group, pending = _group_in(log.quote.text), log.remains.pending.get(-1 if log.rank is None else log.rank)
    if pending and "dump signal" not in log.quote.text:
        pending.group = pending.group or group
    if log.rank is not None and group:
        log.remains.progress.setdefault((log.rank, group), Progress(int(match[1]), int(match[2]), log.quote))


@_on("Stack trace of the failed collective:")
def _stack(log: Log, _: re.Match[str]) -> None:
    log.stack_of = log.remains.pending.get(-1 if log.rank is None else log.rank)


@_on(" from ", r"#\d+ (\S{1,200}) from (.{1,500}):(\d{1,9})$")
def _frame(log: Log, match: re.Match[str]) -> None:
    if log.stack_of and len(log.stack_of.frames) < MOST_QUOTES:
        log.stack_of.frames += users((Frame(match[2], int(match[3]), match[1]),))


@_on("CollectiveFingerPrint(", r"Detected mismatch between collectives")
def _fingerprints(log: Log, match: re.Match[str]) -> None:
    pattern = rf"Rank (\d{{1,7}}) is running collective: CollectiveFingerPrint\(SequenceNumber={_N}, OpType=(\w+)"
    sides = re.findall(pattern + r"(?:, TensorShape=(\[[\d, ]*\]), TensorDtypes=\[?(\w+))?", match.string[:4000])
    shapes = [tuple(map(int, re.findall(r"\d{1,18}", each[3])[:32])) for each in sides]
    signatures = [signature_of(each[2], shape, each[4]) for each, shape in zip(sides, shapes, strict=True)]
    calls = {at: Call(each, CallSite()) for at, each in enumerate(signatures)}
    if not conflict(calls, tuple(calls), REAL_NCCL):  # torch is stricter than the backend, and its error says how
        return
    for at, (rank, _, operation, *_) in enumerate(sides):
        is_global = log.rank is None or int(sides[0][0]) == log.rank  # or these are ranks in a subgroup
        if is_global or not at:
            pending = Pending(log.quote, operation, max(1, int(sides[0][1])), signatures[at], "checked")
            log.remains.pending.setdefault(int(rank) if is_global or log.rank is None else log.rank, pending)


@_on("but didn't join", r"\[([\d, ]{1,2000})\] finished collective")
@_on("failed to pass monitoredBarrier", r"Ranks? ([\d, ]{1,2000}) failed to pass")
def _named_late(log: Log, match: re.Match[str]) -> None:
    for rank in re.findall(r"\d{1,7}", match[1]):
        log.remains.named_late.setdefault(int(rank), log.quote)


@_on("ncclUniqueId from [0]", r"\[(\d{1,7})\] is setting up NCCL communicator.*(?i:timeout)")
def _waits_for_communicator(log: Log, match: re.Match[str]) -> None:
    if log.rank in (None, int(match[1])) and ("default_pg" in match.string or "key '0'" in match.string):
        log.remains.named_late.setdefault(0, log.quote)


@_on("terminated with exception: CUDA", r"exception: (CUDA .*)")
@_on("what():", r"what\(\): +(?:\[.*exception: )?(CUDA .*|NCCL error.*)")
@_on(
    "Duplicate GPU detected", r"(Duplicate GPU detected : rank \d{1,7} and rank \d{1,7} both on CUDA device [0-9a-f]+)"
)
def _native_error(log: Log, match: re.Match[str]) -> None:
    is_repeat = log.rank is None and any(each.failure.message == match[1] for each in log.remains.raised)
    if not is_repeat and len(log.remains.raised) < 100 * MOST_QUOTES:
        log.remains.raised.append(Raised(log.rank, Failure("DistBackendError", match[1], (), ""), log.quote))


@_on("NCCL WARN", r"([\w.-]{1,100}):\d+:\d+ \[\d+\] .{0,100}NCCL WARN (NET/|socket\w+: Connect)")
@_on("ncclRemoteError:", r"()ncclRemoteError")
@_on("ncclSystemError:", r"()ncclSystemError")
def _network(log: Log, match: re.Match[str]) -> None:
    log.remains.network.setdefault(match[1], log.quote)


@_on("watchdog got stuck")
@_on("Heartbeat monitor timed out")
def _stuck_watchdog(log: Log, _: re.Match[str]) -> None:
    log.remains.stuck_watchdogs[:1] = log.remains.stuck_watchdogs[:1] or [log.quote]


@_on("Fatal Python error")
def _fatal(log: Log, _: re.Match[str]) -> None:
    log.fatal_at = log.fatal_at if log.fatal_frames else log.quote.line


@_on("closing signal SIGTERM")
@_on("Killing subprocess")
def _stopped(log: Log, _: re.Match[str]) -> None:
    log.remains.launched += 1


@_on("Unable to shutdown process", r"process (\d+)")
def _forced(log: Log, match: re.Match[str]) -> None:
    log.forced.add(match[1])


@_on("failed (exitcode", rf"failed \(exitcode: {_N}\)")
@_on("exits with return code", rf"return code = {_N}")
@_on("terminated with code", rf"Child process with PID \d+ terminated with code {_N}")
def _failed(log: Log, match: re.Match[str]) -> None:
    log.failed_at[MOST_QUOTES:] = []
    log.failed_at.append(Exit(None, int(match[1]), log.quote))
    log.remains.launched += "exitcode" in match[0]
    log.note_deaths()


@_on("srun: error", r"Exited with exit code")
def _task_failed(log: Log, _: re.Match[str]) -> None:
    log.ended_at[MOST_QUOTES:] = [log.quote.line]


@_on("will restart worker group")
def _restart(log: Log, _: re.Match[str]) -> None:
    log.begin_attempt()


@_on("Failures:")
@_on("Root Cause (first observed")
def _summary(log: Log, match: re.Match[str]) -> None:
    log.has_summary, log.is_root_cause = True, match[0].startswith("Root")


@_on("(local_rank: ", r"rank +: (\d{1,7}) \(local_rank")
def _listed(log: Log, match: re.Match[str]) -> None:
    log.listed = int(match[1])
    log.remains.root_causes.update([log.listed] * log.is_root_cause)


@_on("exitcode  :", rf"exitcode +: {_N} \(pid: (\d+)")
def _listed_status(log: Log, match: re.Match[str]) -> None:
    if int(match[1]) not in _BY_A_LAUNCHER and match[2] not in log.forced:
        log.remains.exits.append(Exit(log.listed, int(match[1]), log.quote))


@_on("terminated with signal SIG", r"process (\d{1,7}) terminated with signal (SIG\w+)")
def _spawned_signal(log: Log, match: re.Match[str]) -> None:
    if match[2] in signal.Signals.__members__:
        log.remains.exits.append(Exit(int(match[1]), -signal.Signals[match[2]], log.quote))


@_on("kill event", r"Detected \d+ oom[-_]kill event")
def _out_of_memory(log: Log, _: re.Match[str]) -> None:
    log.remains.exits.append(Exit(None, -signal.SIGKILL, log.quote))
    log.remains.out_of_memory = log.quote


@_on("CANCELLED AT", r"\*\*\* (JOB|STEP) .* CANCELLED AT")
@_on("death signal")
@_on("KeyboardInterrupt", r"KeyboardInterrupt$")
def _from_outside(log: Log, _: re.Match[str]) -> None:
    log.remains.from_outside = log.remains.from_outside or log.quote
