"""`device-mismatch`, `cpu-collective` and `duplicate-device`: crashes that are about where a tensor is."""

import re

from ...model.failures.deaths import Death
from ...model.scripts import Scripts, Site
from ...model.world import Process
from ...protocol.devices import GpuRecord
from ...protocol.values import Failure, Misplaced
from .. import wording
from ..findings import Code, Finding
from ..registry import crash_cause

_CPU_COLLECTIVE = re.compile(r"No backend type associated with device type cpu|Tensors must be CUDA and dense")
_DUPLICATE = re.compile(r"Duplicate GPU detected : rank (\d+) and rank (\d+)|Multiple Ranks are using the same GPU")
# From torch 2.15 on, a group is bound to the GPU of the rank's number, and refuses a tensor on any other.
_NOT_THE_GROUPS = re.compile(r"Expected tensor on cuda:\d+ but found tensor on cuda")
_NEEDS_HOST = re.compile(
    r"can't convert cuda|should be a 1D CPU|only implemented on CPU tensors|cannot pin 'torch.cuda"
    r"|RNG state must be a torch.ByteTensor"
)
_MIXES = re.compile(
    r"Expected all tensors to be on the same device|indices should be either on cpu|are not at the same device"
    r"|Input type \(torch\.(?!cuda)\w+\) and weight type \(torch\.cuda|Input type \(torch\.cuda\.\w+\) and weight type "
    r"\(torch\.(?!cuda)|Gather function not implemented for CPU|must have its parameters and buffers on device"
    r"|device type for generator but found|is not on the expected device|but backend constrained to"
    r"|only work with single-device/multiple-device GPU modules|input module must be on the same type of devices"
    r"|SyncBatchNorm (expected input tensor to be on|layers only work with GPU)|must be on devices\[0\]"
    r"|attempting to assign a gradient (located on|with device)|Expected all input tensors to be CUDA"
    r"|Tensors of the same index must be on the same device|invalid gradient at index \d+ - expected device"
)
_SHOW_ORIGIN = ("", "plain-attribute", "plain-container")


DEVICE_MISMATCH, CPU_COLLECTIVE = Code("device-mismatch", "error"), Code("cpu-collective", "error")
DUPLICATE_DEVICE = Code("duplicate-device", "error")


@crash_cause(supersedes=["stray_contexts"])
def shared_gpu(deaths: list[Death], scripts: Scripts) -> Finding | None:
    process, failure, text = _lowest(deaths)
    duplicate = _DUPLICATE.search(text)
    if not duplicate and (elsewhere := _NOT_THE_GROUPS.search(text)) and process.rank in _sharing(process)[0]:
        duplicate = elsewhere
    return _duplicate_device(process, failure, duplicate, scripts) if failure and duplicate else None


@crash_cause()
def misplaced_tensor(deaths: list[Death], scripts: Scripts) -> Finding | None:
    process, failure, text = _lowest(deaths)
    ranks = [death.process.assigned_rank or 0 for death in deaths]
    if failure and _CPU_COLLECTIVE.search(text):
        return _cpu_collective(process, ranks, failure, scripts)
    if failure and (_NEEDS_HOST.search(text) or _MIXES.search(text) or _NOT_THE_GROUPS.search(text)):
        return _device_mismatch(ranks, failure, text, scripts)
    return None


def _lowest(deaths: list[Death]) -> tuple[Process, Failure | None, str]:
    """The lowest rank, its error, and what others than the program have said in it."""
    death = min(deaths, key=lambda death: death.process.assigned_rank or 0)
    chain = death.failure.chain[:2] if death.failure else []
    return death.process, death.failure, "\n".join(text for text, origin in chain if origin != "program")


def _device_mismatch(ranks: list[int], failure: Failure, text: str, scripts: Scripts) -> Finding:
    misplaced = failure.misplaced
    sites = [scripts.site(ranks, failure.frames), *_origin(ranks, misplaced, failure, scripts)]
    notes = [f"torch says {wording.headline(failure)}"]
    tensor = f"`{misplaced.name}`" if misplaced and misplaced.name else "a tensor"
    if "Gather function" in text:
        summary = "a replica returns a CPU tensor, which DataParallel cannot gather"
        help = "make it on the input's device, as in `torch.tensor(…, device=x.device)`"
    elif _NEEDS_HOST.search(text):
        summary = f"{tensor} is on {misplaced.device if misplaced else 'a GPU'}, where a host tensor is needed"
        help = "copy it to the host first, with `.detach().cpu()`"
    elif "generator" in text:
        summary, help = "a random generator is on another device than its tensor", "pass `device=` to `torch.Generator`"
    elif misplaced:
        reason, help = _reason(misplaced, scripts)
        meets = f" and meets one on {misplaced.other}" if misplaced.other else ""
        summary = f"{tensor} is on {misplaced.device}{meets}" + (f": {reason}" if reason else "")
    elif _NOT_THE_GROUPS.search(text):
        summary = "a collective is given a tensor on another GPU than its group's"
        help = "call `torch.cuda.set_device(local_rank)` first, and use that device throughout"
    else:
        summary, help = "an operation mixes tensors on different devices", "move them to one device with `.to(device)`"
    return DEVICE_MISMATCH(summary, help, sites, notes, blamed=ranks)


def _reason(tensor: Misplaced, scripts: Scripts) -> tuple[str, str]:
    """Why it is there, and the remedy."""
    holder, kind = f"`{tensor.holder}`", f"`{tensor.holder_type}`"
    if tensor.why == "plain-attribute":
        mover = (
            "DataParallel did not copy it"
            if tensor.in_replica and tensor.device != "cpu"
            else "`.to()` did not move it"
        )
        return f"{holder} is a plain attribute, so {mover}", "register it as a buffer, with `self.register_buffer(…)`"
    if tensor.why == "plain-container":
        container = "nn.ModuleDict" if tensor.holder_type == "dict" else "nn.ModuleList"
        return (
            f"{holder} is a plain {tensor.holder_type}, so `.to()` did not move what it holds",
            f"make it an `{container}`",
        )
    if tensor.why in ("immovable", "movable") and tensor.in_replica:
        return f"the batch is a {kind}, which DataParallel does not split", "pass the model a plain dict of its tensors"
    if tensor.why == "immovable":
        return (
            f"{holder} is a {kind}, which has no `.to()`",
            f"give {kind} a `to(device)` method, or use a dict or dataclass",
        )
    if tensor.why == "movable":
        return f"{holder} is a {kind} that nothing has moved", f"move it yourself, with `{tensor.holder}.to(device)`"
    if tensor.why == "module" and tensor.in_replica and tensor.device != "cpu":
        help = "reach it through `self` in an ordinary method: a stored method, lambda or hook keeps the original"
        return f"{holder} is the original module, not DataParallel's copy for this GPU", help
    if tensor.why in ("module", "metric"):
        what = "metric" if tensor.why == "metric" else "module"
        return f"the {what} {holder} was not moved there", f"call `{tensor.holder}.to(device)` before it is used"
    help = "create it on the other tensor's device with `device=`, or move it with `.to(device)`"
    if tensor.origin is None:
        return "", help
    return f"`{tensor.how}` put its data there, at {scripts.where(tensor.origin)}", help


def _origin(ranks: list[int], tensor: Misplaced | None, failure: Failure, scripts: Scripts) -> list[Site]:
    if tensor is None or tensor.origin is None or tensor.origin in failure.frames[:1] or tensor.why not in _SHOW_ORIGIN:
        return []
    return [scripts.site(ranks, (tensor.origin,), f"put on {tensor.device} by `{tensor.how}`")]


def _cpu_collective(process: Process, ranks: list[int], failure: Failure, scripts: Scripts) -> Finding:
    call, misplaced = process.trouble.refused, failure.misplaced
    call_site = call.call_site if call else None
    frames = call_site.logged_at if call_site and call_site.logged_at and call_site.runs_loop else failure.frames
    what = f"`{misplaced.name}`" if misplaced and misplaced.name else "a tensor"
    help = 'move it to this rank\'s GPU first, or create the group with `backend="cpu:gloo,cuda:nccl"`'
    if call_site and call_site.metric:
        what = f"the state `{call_site.state}`" if call_site.state else "its state"
        help = "keep the metric on this rank's GPU, or sync CPU state with `devcheck.reference.compute(metric)`"
    elif call_site and call_site.key:
        what, help = "the value", "log a tensor that is on `self.device`"
    doing = wording.do(ranks, wording.doing(call)) if call else wording.do(ranks, "start a collective")
    summary = f"{doing} with {what} on the CPU, and NCCL takes only CUDA tensors"
    sites = [scripts.site(ranks, frames), *_origin(ranks, misplaced, failure, scripts)]
    return CPU_COLLECTIVE(summary, help, sites, [f"torch says {wording.headline(failure)}"], blamed=ranks)


def _duplicate_device(process: Process, failure: Failure, match: re.Match[str], scripts: Scripts) -> Finding:
    # NCCL counts ranks within the group, which for a subgroup are not the job's, and from 2.30 on it names none.
    ranks, context = _sharing(process)
    ranks = ranks or [int(rank) for rank in match.groups() if rank] or [process.assigned_rank or 0]
    gpu = f"GPU {context.index if context.number is None else context.number}" if context else "one GPU"
    sites = [scripts.site(ranks, failure.frames)]
    if context and context.frames and context.frames[:1] != failure.frames[:1]:
        sites.append(scripts.site([process.assigned_rank or 0], context.frames, f"first used {gpu} here"))
    help = "give each rank its own GPU: call `torch.cuda.set_device(local_rank)` first, and use that device throughout"
    shares = f"share {gpu}" if len(ranks) > 1 else "has peers that share a GPU"
    summary = f"{wording.ranks(ranks)} {shares}, which NCCL refuses within a group"
    return DUPLICATE_DEVICE(summary, help, sites, blamed=ranks * (len(ranks) > 1))


def _sharing(process: Process) -> tuple[list[int], GpuRecord | None]:
    """Every member gets the error. Which ranks use one GPU in their collectives, or else have a context on it?"""
    for event in ("collective", "context"):
        users: dict[str, dict[int, Process]] = {}
        for rank, peer in process.world.ranks.items() if process.world else ():
            for uuid in peer.gpus.reported.get(event, {}):
                users.setdefault(uuid, {})[rank] = peer
        shared = [(uuid, peers) for uuid, peers in users.items() if len(peers) > 1]
        if shared:
            uuid, peers = min(shared, key=lambda pair: process.rank not in pair[1])
            gpus = peers.get(process.rank or 0, next(iter(peers.values()))).gpus.reported
            return sorted(peers), gpus.get("context", {}).get(uuid) or gpus[event][uuid]
    return [], next(iter(process.gpus.reported.get("context", {}).values()), None)
