"""What ProcessGroupNCCL refuses in a call's arguments, with its errors."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ...agent.probes.collectives.operators import Operator, flat
from ..tensors import limits

RESULTS, INPUTS = 0, 1
# The arguments that must be contiguous. NCCL copies the others, or takes their memory as it lies.
_CONTIGUOUS = {
    **dict.fromkeys(("allreduce_", "broadcast_", "reduce_", "reduce_scatter_"), (RESULTS,)),
    **dict.fromkeys(("allgather_", "gather_"), (INPUTS,)),
    **dict.fromkeys(("_allgather_base_", "alltoall_", "alltoall_base_"), (RESULTS, INPUTS)),
}
_UNKNOWN_TO_NCCL = {torch.int16: "Short", torch.complex64: "ComplexFloat", torch.complex128: "ComplexDouble"}

is_nccl2 = False  # which wants every tensor to be contiguous


def check(operator: Operator, args: tuple, tensors: list[Any], reduction: str) -> None:
    name = operator.schema_name
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if name == "allreduce_" and tensors[0].is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead.")
    if any(tensor.is_sparse for tensor in tensors):
        raise NotImplementedError(f"Could not run 'c10d::{name}' with arguments from the 'SparseCUDA' backend.")
    strictly_laid = tensors if is_nccl2 else [each for at in _CONTIGUOUS.get(name, ()) for each in flat(args[at])]
    if not all(map(_is_contiguous, strictly_laid)):
        raise ValueError("Tensors must be contiguous")
    if operator.name in ("send", "recv") and not torch.ops.aten.is_non_overlapping_and_dense(tensors[0]):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        _check_whole_and_part(name, *args[:3])
    if name in ("gather_", "scatter_") and len({(each.shape, each.dtype) for each in tensors}) > 1:
        raise ValueError(f"ProcessGroupNCCL::{operator.name}: invalid tensor size or type in the list")
    is_split_into_reals = name in ("reduce_", "scatter_") and tensors[0].is_complex()
    if tensors[0].dtype in _UNKNOWN_TO_NCCL and not is_split_into_reals:
        kind = _UNKNOWN_TO_NCCL[tensors[0].dtype]
        if is_nccl2:
            raise RuntimeError("Unsupported tensor data type for NCCL")
        if operator.name in ("all_to_all", "gather", "scatter"):
            raise RuntimeError(f"Unconvertible NCCL type {kind}")
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {kind}")
    _check_limits(operator, args, tensors, reduction)


def _is_contiguous(tensor: Any) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.is_contiguous() or tensor.is_contiguous(
        memory_format=formats.get(tensor.dim(), torch.contiguous_format)
    )


def _check_whole_and_part(name: str, result: Any, given: Any, boxed_group: Any) -> None:
    size, gathers = dist.ProcessGroup.unbox(boxed_group).size(), name == "_allgather_base_"
    if result.dtype != given.dtype:
        raise TypeError(
            "output tensor must have the same type as input tensor"
            if gathers
            else "input tensor must be the same type as the output tensor."
        )
    if gathers and result.numel() != size * given.numel():
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    if not gathers and given.numel() != size * result.numel():
        raise ValueError("input tensor must be the same size as output size times world size")


def _check_limits(operator: Operator, args: tuple, tensors: list[Any], reduction: str) -> None:
    if reduction == "PREMUL_SUM" and "coalesced" in operator.schema_name:
        limits.refuse("ReduceOp.PREMUL_SUM in a coalesced collective")
    if reduction == "AVG" and not tensors[0].is_floating_point() and operator.schema_name != "allreduce_":
        limits.refuse(f"`{operator.name}` with the mean of {tensors[0].dtype}")
    if operator.name in ("send", "recv") and args[2] == dist.ProcessGroup.unbox(args[1]).rank():
        limits.refuse("a message from a rank to itself")
    if "float8" in str(tensors[0].dtype) and operator.schema_name not in ("_allgather_base_", "send", "recv_"):
        limits.refuse(f"`{operator.name}` on {tensors[0].dtype}")
