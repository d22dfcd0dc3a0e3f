"""What is known of a process apart from its collectives."""

from dataclasses import dataclass, field

from ..protocol.devices import GpuRecord
from ..protocol.processes import CrashRecord, EndedRecord, ExitRecord
from ..protocol.values import Failure


@dataclass
class Role:
    runs_torch: bool = False
    is_launcher: bool = False
    is_runner: bool = False  # of tests or of a notebook
    is_child: bool = False  # of `multiprocessing`
    spawn_index: int | None = None


@dataclass
class Ending:
    crash: CrashRecord | None = None
    exit: ExitRecord | None = None  # by its own account
    end: EndedRecord | None = None  # as its parent or devcheck saw it
    fault_text: str = ""  # what `faulthandler` wrote
    deadline_s: float | None = None  # for which its parent waits for it
    relayed_at: float | None = None  # when a child's failure was last raised in it
    has_last_step: bool = False  # it has taken as many as `--steps` asks for
    is_killed_by_job: bool = False  # another of the job's processes has sent it SIGKILL

    @property
    def first(self) -> CrashRecord | ExitRecord | EndedRecord | None:
        return self.crash or self.exit or self.end

    @property
    def failure(self) -> Failure | None:
        """The exception that ended it, or that it was handling when it exited."""
        return self.crash.failure if self.crash else self.exit.unwinding if self.exit else None


@dataclass
class GpuUse:
    reported: dict[str, dict[str, GpuRecord]] = field(default_factory=dict)  # by its agent: by event and UUID
    seen_on: dict[str, GpuRecord] = field(default_factory=dict)  # by NVML
    peak_bytes: dict[str, int | None] = field(default_factory=dict)

    @property
    def contexts(self) -> dict[str, GpuRecord]:
        return {**self.seen_on, **self.reported.get("context", {})}

    @property
    def own(self) -> set[str]:
        """Those that its collectives use; without any, those that it computes on, or the one where it holds most."""
        largest = sorted(self.contexts, key=lambda uuid: self.peak_bytes.get(uuid) or 0)[-1:]
        is_plain = len(self.contexts) == 1 or all(map(self.peak_bytes.get, self.contexts))
        return set(self.reported.get("collective") or self.reported.get("working") or (largest if is_plain else ()))
