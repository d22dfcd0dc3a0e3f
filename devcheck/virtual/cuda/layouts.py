"""Collectives that NCCL takes and gloo does not, put in terms that gloo accepts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...agent.probes.collectives import waits
from ...agent.probes.collectives.operators import Operator, flat
from ..tensors import limits
from ..tensors.places import CPU_DEVICE


def serve(operator: Operator, args: tuple, tensors: list[Any], reduction: str, run: Callable[..., Any]) -> Any:
    """`run` takes the arguments for gloo, and gives the operator's results, which end with its Work."""
    name = operator.schema_name
    if name == "alltoall_":
        return _all_to_all(*args[:3])
    if name == "allgather_" and len({(each.shape, each.stride()) for each in tensors}) > 1:
        return _all_gather_padded(args, run)
    if name in ("reduce_scatter_", "_reduce_scatter_base_") and reduction:
        return _reduce_scatter_whole(args, reduction)
    if name == "allreduce_":
        return _all_reduce(args, reduction, run)
    if name == "reduce_":
        return _reduce(args, reduction, run)
    if name == "_allgather_base_":
        return args[0], run(*map(_as_flat_bytes, args[:2]), *args[2:])[1]
    if name == "alltoall_base_" and not all(each.is_contiguous() for each in tensors):
        return run(*(as_in_memory(each).view(len(each), -1) for each in args[:2]), *args[2:])
    return run(*args)


def as_in_memory(tensor: Any) -> Any:
    """NCCL takes a pointer and a count, whatever the strides are."""
    return tensor.detach().as_strided([tensor.numel()], [1])


def _as_flat(tensor: Any) -> Any:
    return tensor.detach().reshape(-1)  # gloo copies with autograd on, where NCCL only moves bytes


def _as_flat_bytes(tensor: Any) -> Any:
    """gloo checks shapes and knows few dtypes, where NCCL only counts bytes."""
    return as_in_memory(tensor).view(torch.uint8) if tensor.element_size() == 1 else as_in_memory(tensor)


def _gloo(boxed_group: Any) -> Any:
    """What is asked of it directly is not recorded a second time."""
    return dist.ProcessGroup.unbox(boxed_group)._get_backend(CPU_DEVICE)


def _all_gather_padded(args: tuple, run: Callable[..., Any]) -> Any:
    results, (own,) = flat(args[0]), args[1]
    longest = max(each.numel() for each in [*results, own])
    padded = [own.new_zeros(longest) for _ in results]
    _, work = run([padded], [torch.nn.functional.pad(_as_flat(own), (0, longest - own.numel()))], *args[2:])
    return args[0], _filled_after(dist.Work.unbox(work), results, lambda: padded)


def _reduce_scatter_whole(args: tuple, reduction: str) -> Any:
    """gloo's own takes only even parts, and fills its result only when it is waited for."""
    gloo, results, inputs = _gloo(args[2]), flat(args[0]), flat(args[1])
    if not isinstance(args[1], list):
        results, inputs = [as_in_memory(args[0])], [as_in_memory(args[1])]
    whole = torch.cat([_as_flat(each) for each in inputs])
    reduction = _premultiplied(whole, reduction)
    sizes = [each.numel() for each in inputs] if isinstance(args[1], list) else [results[0].numel()] * gloo.size()
    if sum(sizes) != whole.numel():
        raise ValueError("input tensor must be the same size as output size times world size")
    own = whole.split(sizes)[gloo.rank()]
    if reduction == "AVG":
        return args[0], _filled_after(gloo.allreduce(whole), results, lambda: [_mean(own, gloo.size())])
    return args[0], _filled_after(gloo.allreduce(whole, getattr(dist.ReduceOp, reduction)), results, lambda: [own])


def _all_to_all(results: list[Any], inputs: list[Any], boxed_group: Any) -> Any:
    """Even parts take this way too, as another rank's may be uneven."""
    takes, gives = ([each.numel() for each in parts] for parts in (results, inputs))
    received = results[0].new_empty(sum(takes))
    work = _gloo(boxed_group).alltoall_base(received, torch.cat([_as_flat(each) for each in inputs]), takes, gives)
    return results, _filled_after(work, results, lambda: received.split(takes))


def _all_reduce(args: tuple, reduction: str, run: Callable[..., Any]) -> Any:
    """NCCL's sum of truth values is their maximum. gloo has no mean of integers, and in older releases none at all."""
    (tensor,), gloo = args[0], _gloo(args[1])
    if _premultiplied(tensor, reduction) != reduction:
        return args[0], gloo.allreduce(tensor, dist.ReduceOp.SUM).boxed()
    if reduction == "SUM" and tensor.dtype is torch.bool:
        return args[0], gloo.allreduce(tensor, dist.ReduceOp.MAX).boxed()
    if reduction != "AVG":
        return run(*args)
    work = gloo.allreduce(tensor, dist.ReduceOp.SUM)
    return args[0], _filled_after(work, args[0], lambda: [_mean(_as_flat(tensor), gloo.size())])


def _reduce(args: tuple, reduction: str, run: Callable[..., Any]) -> Any:
    """gloo leaves partial sums on the ranks that are not the root."""
    gloo, root = _gloo(args[1]), args[3]
    tensor = args[0][0] if gloo.rank() == root else args[0][0].detach().clone()
    if _premultiplied(tensor, reduction) != reduction:
        return gloo.reduce(tensor, root, dist.ReduceOp.SUM).boxed()
    return run([tensor], *args[1:])


def _premultiplied(tensor: Any, reduction: str) -> str:
    """Applies the factor of `PREMUL_SUM` in place, and gives the reduction that remains."""
    if reduction != "PREMUL_SUM":
        return reduction
    options = waits.acting_thread().options
    if options is None:
        limits.refuse("ReduceOp.PREMUL_SUM in a collective that C++ issues")
    factor = options.reduceOp.__getstate__()[1]
    tensor.data.mul_(factor.item() if isinstance(factor, torch.Tensor) else factor)
    return "SUM"


def _mean(total: Any, count: int) -> Any:
    return total.div(count, rounding_mode=None if total.is_floating_point() or total.is_complex() else "trunc")


def _filled_after(work: Any, results: list[Any], parts: Callable[[], Any]) -> Any:
    def fill(done: Any) -> list[Any]:
        done.value()
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            return [result.copy_(part[: result.numel()].view(result.shape)) for result, part in zip(results, parts())]

    return finished_by(work.get_future().then(fill))


def finished_by(future: Any) -> Any:
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()
