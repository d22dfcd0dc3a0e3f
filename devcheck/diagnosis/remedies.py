"""The one thing to do about a missing or mismatched collective, by what the collective was for."""

from . import wording
from .lines import Call

_UNEVEN_STEPS = (
    "every rank must run the same number of steps: give each the same number of batches, decide to skip or stop with "
    "an `all_reduce` first, or train inside `torch.distributed.algorithms.Join`"
)
_SKIPPED_STEP = (
    "skip a step or stop on every rank or on none: share the decision with an `all_reduce` first, or call `backward()` "
    "on the loss multiplied by zero"
)
_IN_ANY_FORWARD = ("ddp-buffers", "sync-batchnorm")  # that of an evaluation too
_MISSING = {
    "step": "give every rank the same number of batches, and decide to stop on all ranks, not on one",
    "ddp-buffers": "run the wrapped model on every rank, or call `model.module(...)` where only some ranks evaluate",
    "ddp-init": "wrap the model in DistributedDataParallel on every rank, at the same point",
    "sync-batchnorm": "run the training forward on every rank, or call `model.eval()` first where only some do",
    "fsdp-gather": "run forward and backward on every rank: each holds a shard that the others need",
    "fsdp-reduce": "run forward and backward on every rank: each holds a shard that the others need",
}
_MISMATCH = {
    "operation": "make every rank call the same collectives in the same order",
    "root": "pass the same `src` or `dst` on every rank",
    "dtype": "give the tensor the same dtype on every rank, the receiving buffers too",
    "size": "give the tensor the same size on every rank: exchange the sizes first and pad to the largest",
    "shape": "give the tensor the same shape on every rank",
    "reduction": "pass the same `op` on every rank",
}


def for_missing(call: Call, is_conditional: bool, is_known: bool) -> str:
    """`is_conditional`: a test keeps the other ranks from the call. `is_known`: they have made it at other times."""
    spot, operation = call.spot, call.signature.operation
    if spot.key:
        return f"log `{spot.key}` on every rank, or log it with `rank_zero_only=True` and without `sync_dist=True`"
    if spot.metric and (not is_known or not spot.entry.endswith("compute")):
        calls = wording.called(spot) if not wording.runs_whole_loop(spot) else "the metric"
        option = "`sync_on_compute=False`" if spot.entry.endswith("compute") else "`dist_sync_on_step=False`"
        return f"call {calls} on every rank and guard only the printing, or build the metric with {option}"
    if spot.metric:
        return (
            "call `compute()` on every rank, and build the metric with `compute_with_cache=False`: a rank with no "
            "`update()` since its last `compute()` returns the cached value and does not sync"
        )
    if spot.purpose == "save":
        return f"call {wording.called(spot)} on every rank: it syncs them, and only rank 0 writes the file"
    is_step = spot.purpose in ("ddp-backward", "ddp-forward") or (spot.purpose in _IN_ANY_FORWARD and is_known)
    if is_step:
        return _SKIPPED_STEP if is_conditional else _UNEVEN_STEPS
    if spot.purpose in _MISSING:
        return _MISSING[spot.purpose]
    if operation in ("send", "recv"):
        return "give every `send` a `recv` on its peer, with the same group and tag"
    if operation == "init_process_group":
        return "call `init_process_group()` on every rank before any returns, and start `world_size` processes"
    if operation == "connect":
        return "call `barrier()` on the group first, or pass `device_id=`: NCCL connects all members at its first use"
    if operation == "split_group":
        return "call `split_group()` on every rank of the parent group, members or not, and in the same order"
    if operation == "new_group":
        return "call `new_group()` on every rank of the job, members or not, with the same ranks and in the same order"
    if wording.runs_whole_loop(spot) and spot.within.startswith("EarlyStopping"):
        return "log the key that `EarlyStopping` monitors on every rank, with `sync_dist=True`"
    if wording.runs_whole_loop(spot):
        return "keep the ranks on the same path: the same number of batches, and the same decision to stop, save or log"
    calls = wording.called(spot) or f"`{operation}()`"
    if is_conditional and not is_known:
        return f"call {calls} on every rank, and guard only what uses its result"
    return f"make every rank reach {calls} the same number of times; share any decision that differs by rank first"


def for_mismatch(call: Call, aspect: str) -> str:
    spot = call.spot
    if spot.key and aspect == "subject":
        return "log the same keys in the same order on every rank, with a metric object for a key that may be empty"
    if aspect == "entries":
        return "call `update()` equally often on every rank, or sync with `devcheck.reference.compute(metric)`"
    if spot.metric and aspect == "subject":
        return "compute the same metrics in the same order on every rank"
    if spot.metric:
        return "give every rank's state the same dtype and number of dimensions, even a rank that has no data"
    if spot.purpose.startswith("ddp"):
        return "build the same model on every rank, and use the same parameters in each step"
    if spot.entry.endswith("_object_list") and aspect == "size":
        return "pass a list of the same length on every rank, with `None` for each object that a rank receives"
    if spot.entry.startswith("Accelerator.gather") and aspect == "size":
        return "pad first, with `accelerator.pad_across_processes(tensor, dim=...)`, or gather with `gather_object`"
    return _MISMATCH[aspect]
