"""`stray-context`: a rank that holds memory on a GPU which is not its own."""

from collections.abc import Iterator

from ...model.gpus import Stray, strays_in_survey, strays_in_world
from ...model.scripts import Scripts
from ...model.views import JobView
from .. import wording
from ..findings import Code, Finding
from ..registry import Stage, job_check

STRAY_CONTEXT = Code("stray-context", "warning")

_REMEDIES = {
    "torch.load": 'pass `map_location="cpu"`, or this rank\'s device, to `torch.load`',
    "torch.cuda.set_device": "pass `set_device` the GPU that this rank trains on, and no other before it",
    "torch.cuda.mem_get_info": "ask only about this rank's own GPU, or ask NVML, which needs no context",
    "": "select this rank's GPU with `torch.cuda.set_device` before anything uses CUDA, or build on the CPU",
}
_WITHOUT_A_LINE = "call `torch.cuda.set_device(local_rank)` first, and pass `map_location` to `torch.load`"


@job_check(Stage.WASTE)
def stray_contexts(view: JobView) -> Iterator[Finding]:
    strays = [stray for each in view.worlds for stray in strays_in_world(each.world, view.is_final)]
    if not view.job.processes:  # no agent reports
        strays = strays_in_survey(view.job.outside.survey).found
    by_cause: dict[object, list[Stray]] = {}
    for stray in strays:
        by_cause.setdefault((stray.frames[:1], stray.how) if stray.frames else stray.gpu, []).append(stray)
    return (_finding(same, view.scripts) for same in by_cause.values())


def _finding(strays: list[Stray], scripts: Scripts) -> Finding:
    first, ranks, names = strays[0], sorted({each.rank for each in strays}), sorted({each.gpu for each in strays})
    owners = {each.owner for each in strays if each.owner is not None}
    held = ", ".join(names[:4]) + ", …" * (len(names) > 4)
    if owners & set(ranks):
        where = f"each other's GPUs: {held}"
    elif owners:
        where = f"{held}, which belong{'s' * (len(names) == 1)} to {wording.ranks(owners)}"
    else:
        where = f"{held}, which the job did not select"
    summary = f"{wording.do(ranks, 'hold')} memory on {where}"
    label = f"first used it through `{first.how}`" if first.how else "was about here when it was noticed"
    site = scripts.site(ranks, first.frames, label if first.frames else "seen by NVML")
    help = _REMEDIES.get(first.how, _REMEDIES[""]) if first.frames else _WITHOUT_A_LINE
    notes = ["a CUDA context keeps hundreds of MiB there until the process ends, even once its tensors are freed"]
    return STRAY_CONTEXT(summary, help, [site], notes, blamed=ranks)
