"""Samples NVML while a job runs, and draws up the table of ranks by GPU."""

import threading

from ..diagnosis.contexts import own_gpus
from ..diagnosis.job import Job
from ..diagnosis.occupancy import Survey
from ..diagnosis.records import GpuRecord
from ..report.run import GpuTable, Holding

SAMPLE_EVERY_S = 1.0


class GpuSampler:
    """In a thread, as a call into a sick driver can block for ever."""

    def __init__(self, job: Job) -> None:
        self._job, self._latest = job, Survey()
        self._merged: Survey | None = None
        self._unknowns: dict[str, None] = {}
        self._stopping = threading.Event()
        if not job.virtual:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        from . import nvml

        while True:
            self._latest = nvml.survey()
            if self._latest.driver is None or self._stopping.wait(SAMPLE_EVERY_S):
                return

    def stop(self) -> None:
        self._stopping.set()

    def merge(self, node: str = "") -> None:
        """A context that NVML shows and the agent has not reported counts too."""
        survey = self._latest
        if survey is self._merged:
            return
        self._merged = survey
        self._unknowns.update(dict.fromkeys(each for each in survey.unknowns if "PID" not in each))
        unmatched = [each for gpu in survey.gpus for each in gpu.processes if each.command is None]
        if unmatched:
            self._unknowns[
                "cannot tell whose some of the PIDs that NVML lists are: in a container they are the host's"
            ] = None
        for gpu in survey.gpus:
            for occupant in gpu.processes:
                process = self._job.find(node, occupant.pid)
                if process and not process.end and gpu.uuid:
                    figures = [occupant.used_bytes, process.peak_bytes.get(gpu.uuid)]
                    process.peak_bytes[gpu.uuid] = max(filter(None, figures), default=None)
                    process.seen_on[gpu.uuid] = GpuRecord("context", gpu.uuid, name=gpu.name, number=gpu.number)

    def table(self) -> GpuTable:
        numbers = {gpu.uuid: gpu.number for gpu in self._latest.gpus}
        holdings = []
        for process in self._job.processes:
            for uuid, context in process.contexts.items() if not process.is_launcher else ():
                number = next(
                    each for each in (numbers.get(uuid), context.number, context.index, 0) if each is not None
                )
                own = uuid in own_gpus(process) if own_gpus(process) else None
                holdings.append(Holding(process.seat, number, process.peak_bytes.get(uuid), own))
        kind = "virtual" if self._job.virtual else "real" if holdings or numbers else "none"
        return GpuTable(kind, holdings, list(self._unknowns))  # type: ignore[arg-type]
