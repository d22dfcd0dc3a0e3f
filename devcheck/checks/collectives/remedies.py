"""The one thing to do about a missing or mismatched collective, by what the collective was for."""

from ...frameworks.definition import Missing
from ...frameworks.registry import FRAMEWORKS
from ...model.matching import Call
from .. import wording

_MISSING = {
    "send": "give every `send` a `recv` on its peer, with the same group and tag",
    "recv": "give every `send` a `recv` on its peer, with the same group and tag",
    "init_process_group": (
        "call `init_process_group()` on every rank before any returns, and start `world_size` processes"
    ),
    "connect": "call `barrier()` on the group first, or pass `device_id=`: NCCL connects all members at its first use",
    "split_group": "call `split_group()` on every rank of the parent group, members or not, and in the same order",
    "new_group": (
        "call `new_group()` on every rank of the job, members or not, with the same ranks and in the same order"
    ),
}
_MISMATCH = {
    "operation": "make every rank call the same collectives in the same order",
    "root": "pass the same `src` or `dst` on every rank",
    "dtype": "give the tensor the same dtype on every rank, the receiving buffers too",
    "size": "give the tensor the same size on every rank: exchange the sizes first and pad to the largest",
    "shape": "give the tensor the same shape on every rank",
    "module": "run the same sharded modules in the same order on every rank, on a dummy input if need be",
    "reduction": "pass the same `op` on every rank",
}


def for_missing(call: Call, is_conditional: bool, is_known: bool) -> str:
    """The arguments are those of `Missing`."""
    call_site, operation = call.call_site, call.signature.operation
    called = wording.called(call_site) or f"`{operation}()`"
    missing = Missing(call_site, called, is_conditional, is_known)
    if remedy := next(filter(None, (each.remedy_for_missing(missing) for each in FRAMEWORKS)), ""):
        return remedy
    if call_site.purpose == "save":
        return f"call {called} on every rank: it syncs them, and only rank 0 writes the file"
    if call_site.purpose == "step":
        return "give every rank the same number of batches, and decide to stop on all ranks, not on one"
    if operation in _MISSING:
        return _MISSING[operation]
    if call_site.runs_loop:
        return "keep the ranks on the same path: the same number of batches, and the same decision to stop, save or log"
    if is_conditional and not is_known:
        return f"call {called} on every rank, and guard only what uses its result"
    return f"make every rank reach {called} the same number of times; share any decision that differs by rank first"


def for_mismatch(call: Call, aspect: str) -> str:
    remedies = (each.remedy_for_mismatch(call.call_site, aspect) for each in FRAMEWORKS)
    return next(filter(None, remedies), "") or _MISMATCH[aspect]
