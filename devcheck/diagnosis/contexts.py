"""`stray-context`: a rank that holds memory on a GPU which is not its own."""

from . import wording
from .findings import Finding, finding
from .job import Job
from .records import GpuRecord
from .source import Sources
from .world import Process, World

SETTLED_OPERATIONS = 200  # by then a rank has begun to work on every GPU that it means to use

_REMEDIES = {
    "torch.load": 'pass `map_location="cpu"`, or this rank\'s device, to `torch.load`',
    "torch.cuda.set_device": "pass `set_device` the GPU that this rank trains on, and no other before it",
    "torch.cuda.mem_get_info": "ask only about this rank's own GPU, or ask NVML, which needs no context",
    "": "select this rank's GPU with `torch.cuda.set_device` before anything uses CUDA, or build on the CPU",
}


def own_gpus(process: Process) -> set[str]:
    """Those that its collectives use; without any, those that it computes on, or the one where it holds most."""
    largest = sorted(process.contexts, key=lambda uuid: process.peak_bytes.get(uuid) or 0)[-1:]
    plain = len(process.contexts) == 1 or all(map(process.peak_bytes.get, process.contexts))
    return set(process.gpus.get("collective") or process.gpus.get("working") or (largest if plain else ()))


def gpu_name(record: GpuRecord) -> str:
    return f"cuda:{record.index}" if record.number is None else f"GPU {record.number}"


def stray_contexts(job: Job, sources: Sources, final: bool) -> list[Finding]:
    return [each for world in job.worlds if world.size > 1 for each in _of_world(world, sources, final)]


def _of_world(world: World, sources: Sources, final: bool) -> list[Finding]:
    # Until a rank's collectives show which GPU is its own, the one that it computes on may be a stray.
    ranks = {
        rank: each
        for rank, each in world.ranks.items()
        if each.contexts and (final or "collective" in each.gpus or not each.gpus)
    }
    owners = {uuid: rank for rank, process in ranks.items() for uuid in own_gpus(process)}
    strays: dict[object, list[tuple[int, GpuRecord]]] = {}
    for rank, process in ranks.items():
        own, settled = own_gpus(process), final or process.operations >= SETTLED_OPERATIONS
        for uuid, context in process.contexts.items():
            unselected = settled and uuid not in process.gpus.get("working", {}) and world.is_whole
            if own and uuid not in own and (uuid in owners or unselected):
                strays.setdefault((context.frames[:1], context.how), []).append((rank, context))
    return [_finding(contexts, owners, sources) for contexts in strays.values()]


def _finding(strays: list[tuple[int, GpuRecord]], owners: dict[str, int], sources: Sources) -> Finding:
    ranks, contexts = sorted({rank for rank, _ in strays}), [context for _, context in strays]
    first = contexts[0]
    names = sorted({gpu_name(context) for context in contexts})
    theirs = {owners[context.uuid] for context in contexts if context.uuid in owners}
    belongs = f"which belong{'s' * (len(names) == 1)} to {wording.ranks(theirs)}"
    summary = f"{wording.do(ranks, 'hold')} memory on {', '.join(names[:4])}{', …' * (len(names) > 4)}, "
    summary += belongs if theirs else "which the job did not select"
    label = f"first used it through `{first.how}`" if first.how else "was about here when it was noticed"
    site = sources.site(ranks, first.frames, label if first.frames else "seen by NVML")
    notes = ["a CUDA context keeps hundreds of MiB there until the process ends, even once its tensors are freed"]
    return finding("stray-context", summary, _REMEDIES.get(first.how, _REMEDIES[""]), [site], notes, blamed=ranks)
