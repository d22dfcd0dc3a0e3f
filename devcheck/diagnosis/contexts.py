"""`stray-context`: a rank that holds memory on a GPU which is not its own."""

from . import wording
from .findings import Finding, finding
from .job import Job, Process, World
from .records import GpuRecord
from .source import Sources

SETTLED_OPERATIONS = 200  # by then a rank has begun to work on every GPU that it means to use

_REMEDIES = {
    "torch.load": 'pass `map_location="cpu"`, or this rank\'s device, to `torch.load`',
    "torch.cuda.set_device": "pass `set_device` the GPU that this rank trains on, and no other before it",
    "": "select this rank's GPU with `torch.cuda.set_device` before anything uses CUDA, or build on the CPU",
}


def own_gpus(process: Process) -> set[str]:
    """Those that its collectives use; without any, those that it computes on, or the only one that it touches."""
    sole = process.contexts if len(process.contexts) == 1 else ()
    return set(process.gpus.get("collective") or process.gpus.get("working") or sole)


def gpu_name(record: GpuRecord) -> str:
    return f"cuda:{record.index}" if record.number is None else f"GPU {record.number}"


def stray_contexts(job: Job, sources: Sources, final: bool) -> list[Finding]:
    return [each for world in job.worlds if world.size > 1 for each in _of_world(world, sources, final)]


def _of_world(world: World, sources: Sources, final: bool) -> list[Finding]:
    # Until a rank's collectives show which GPU is its own, the one that it computes on may be a stray.
    ranks = {rank: each for rank, each in world.ranks.items() if each.contexts and (final or "collective" in each.gpus)}
    owners = {uuid: rank for rank, process in ranks.items() for uuid in own_gpus(process)}
    strays: dict[object, dict[int, GpuRecord]] = {}
    for rank, process in ranks.items():
        own, settled = own_gpus(process), final or process.operations >= SETTLED_OPERATIONS
        for uuid, context in process.contexts.items():
            unselected = settled and uuid not in process.gpus.get("working", {}) and len(world.ranks) == world.size
            if own and uuid not in own and (uuid in owners or unselected):
                strays.setdefault((context.frames[:1], context.how), {}).setdefault(rank, context)
    return [_finding(contexts, owners, sources) for contexts in strays.values()]


def _finding(contexts: dict[int, GpuRecord], owners: dict[str, int], sources: Sources) -> Finding:
    first = contexts[min(contexts)]
    names = sorted({gpu_name(context) for context in contexts.values()})
    theirs = {owners[context.uuid] for context in contexts.values() if context.uuid in owners}
    belongs = f"which belong{'s' * (len(names) == 1)} to {wording.ranks(theirs)}"
    summary = f"{wording.do(contexts, 'hold')} memory on {' and '.join(names[:4])}, "
    summary += belongs if theirs else "which the job did not select"
    label = f"first used it through `{first.how}`" if first.how else "was about here when it was noticed"
    site = sources.site(list(contexts), first.frames, label if first.frames else "seen by NVML")
    notes = ["a CUDA context keeps hundreds of MiB there until the process ends, even once its tensors are freed"]
    return finding("stray-context", summary, _REMEDIES.get(first.how, _REMEDIES[""]), [site], notes)
