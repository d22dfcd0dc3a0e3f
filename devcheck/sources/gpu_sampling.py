"""Samples NVML while a job runs."""

import threading

import psutil

from ..model.gpus import Survey
from ..model.job import Job
from ..protocol.devices import GpuRecord

SAMPLE_EVERY_S = 1.0
_FOREIGN_PIDS = "cannot tell whose some of the PIDs that NVML lists are: in a container they are the host's"


class GpuSampler:
    """In a thread, as a call into a sick driver can block for ever."""

    def __init__(self, job: Job) -> None:
        self._job, self._latest = job, Survey()
        self._merged: Survey | None = None
        self._unknowns: dict[str, None] = {}
        self._stopping = threading.Event()
        if not job.setting.virtual:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        from . import nvml

        while True:
            self._latest = nvml.survey(identify=False)
            if self._latest.driver is None or self._stopping.wait(SAMPLE_EVERY_S):
                return

    def stop(self) -> None:
        self._stopping.set()

    def merge(self) -> None:
        """A context that NVML shows and the agent has not reported counts too."""
        survey = self._latest
        if survey is self._merged:
            return
        self._merged = survey
        self._unknowns.update(dict.fromkeys(survey.unknowns))
        if not all(psutil.pid_exists(each.pid) for gpu in survey.gpus for each in gpu.processes):
            self._unknowns[_FOREIGN_PIDS] = None
        self._job.outside.survey = Survey(survey.driver, survey.gpus, list(self._unknowns))
        for gpu in survey.gpus:
            for gpu_process in gpu.processes:
                process = self._job.find("", gpu_process.pid)
                if process and not process.ending.end and gpu.uuid:
                    figures = [gpu_process.used_bytes, process.gpus.peak_bytes.get(gpu.uuid)]
                    process.gpus.peak_bytes[gpu.uuid] = max(filter(None, figures), default=None)
                    process.gpus.seen_on[gpu.uuid] = GpuRecord("context", gpu.uuid, name=gpu.name, number=gpu.number)
