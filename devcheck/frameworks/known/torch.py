from __future__ import annotations

from typing import Any

from ...protocol.values import CallSite
from ..definition import Carried, Decision, FrameReader, Framework, Launching, Missing, Observer

_UNEVEN_STEPS = (
    "every rank must run the same number of steps: give each the same number of batches, decide to skip or stop with "
    "an `all_reduce` first, or train inside `torch.distributed.algorithms.Join`"
)
_SKIPPED_STEP = (
    "skip a step or stop on every rank or on none: share the decision with an `all_reduce` first, or call `backward()` "
    "on the loss multiplied by zero"
)
_SHARDS = "run forward and backward on every rank: each holds a shard that the others need"
_MISSING = {
    "ddp-buffers": "run the wrapped model on every rank, or call `model.module(...)` where only some ranks evaluate",
    "ddp-init": "wrap the model in DistributedDataParallel on every rank, at the same point",
    "sync-batchnorm": "run the training forward on every rank, or call `model.eval()` first where only some do",
    "fsdp-gather": _SHARDS,
    "fsdp-reduce": _SHARDS,
}


def _for_missing(missing: Missing) -> str:
    purpose = missing.call_site.purpose
    # An evaluation syncs buffers and statistics too, but at a place where the other ranks have never been.
    if purpose in ("ddp-backward", "ddp-forward") or (
        purpose in ("ddp-buffers", "sync-batchnorm") and missing.is_known
    ):
        return _SKIPPED_STEP if missing.is_conditional else _UNEVEN_STEPS
    if purpose.startswith("fsdp") and missing.call_site.module and missing.is_conditional:
        return f"run `{missing.call_site.module}` on every rank, on a dummy input if need be: each holds a shard of it"
    return _MISSING.get(purpose, "")


def _for_mismatch(call_site: CallSite, aspect: str) -> str:
    if call_site.purpose.startswith("ddp"):
        return "build the same model on every rank, and use the same parameters in each step"
    if call_site.entry.endswith("_object_list") and aspect == "size":
        return "pass a list of the same length on every rank, with `None` for each object that a rank receives"
    return ""


def _plateau(scheduler: Any, metrics: Any = None, *_: Any, **__: Any) -> Decision:
    return Decision("schedule", metrics, optimizer=scheduler.optimizer)


FRAMEWORK = Framework(
    packages=("torch",),
    oldest={"torch": "2.6"},
    harmless_threads=("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker", "torch.profiler"),
    observers=(
        Observer("torch.distributed.launcher.api", "launch_agent", lambda *_, **__: Launching()),
        Observer("torch.optim.lr_scheduler", "ReduceLROnPlateau.step", _plateau),
    ),
    purposes={
        ("nn.parallel.distributed", "__init__"): "ddp-init",
        ("nn.parallel.distributed", "_sync_buffers"): "ddp-buffers",
        ("nn.modules._functions", "forward"): "sync-batchnorm",
        ("nn.modules._functions", "backward"): "sync-batchnorm",
        ("_fsdp_collectives", "foreach_all_gather"): "fsdp-gather",
        ("_fsdp_param_group", "wait_for_unshard"): "fsdp-gather",
        ("_fsdp_collectives", "foreach_reduce"): "fsdp-reduce",
    },
    readers=(
        FrameReader(
            lambda module, code: module.endswith("._fsdp_param_group") and code.co_name in ("unshard", "post_backward"),
            lambda variables: Carried(module=variables["self"]._module_fqn or ""),
        ),
    ),
    plumbing=(".torch.",),
    activities={
        "ddp-backward": "DDP's gradient all-reduce in backward",
        "ddp-buffers": "DDP's buffer broadcast in forward",
        "ddp-forward": "DDP's bucket broadcast in forward",
        "ddp-init": "DDP's constructor",
        "sync-batchnorm": "SyncBatchNorm's exchange of statistics",
        "fsdp-gather": "FSDP's parameter all-gather",
        "fsdp-reduce": "FSDP's gradient reduce-scatter in backward",
    },
    remedy_for_missing=_for_missing,
    remedy_for_mismatch=_for_mismatch,
    crash_remedies={
        "Cannot re-initialize CUDA in forked subprocess": (
            "a forked process cannot use its parent's GPU: keep the data set and `collate_fn` on the CPU, or set "
            "`num_workers=0`, or start the workers with `spawn`"
        ),
        "CUDA kernel errors might be asynchronously reported": (
            "the kernel that failed may come from an earlier line: run with `CUDA_LAUNCH_BLOCKING=1` to see which"
        ),
        "DataLoader worker (pid(s)": (
            "set `num_workers=0` to see the worker's own error. From Python 3.14 on each worker imports your script "
            'again, so its code must be under `if __name__ == "__main__":`'
        ),
        **dict.fromkeys(
            ("'DistributedDataParallel' object has no attribute", "'DataParallel' object has no attribute"),
            "the wrapper hides the model's own attributes: use `model.module`, or `accelerator.unwrap_model(model)`",
        ),
        "has invalid shape": (
            "DataParallel's replicas must return one shape apart from the batch: pad to one length, as with "
            "`pad_packed_sequence(total_length=…)`"
        ),
        "Caught StopIteration in replica": (
            "a DataParallel replica has no `parameters()`: take the device from an input"
        ),
    },
)
