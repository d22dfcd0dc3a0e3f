"""What a call of a `c10d::*` operator says about itself, read by the argument names in its schema."""

from __future__ import annotations

import dataclasses
import math
from itertools import compress
from operator import attrgetter
from typing import Any

import torch

from ....protocol.values import Signature
from . import waits

# The operators that carry data or synchronise, by the name that users know them under.
NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
    "allgather_coalesced_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "gather_": "gather",
    "gather_into_tensor_": "gather",
    "scatter_": "scatter",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv",
}
WITHOUT_PEERS = ("check_for_nan",)
SETTINGS = ("root_rank", "dst", "src", "tag", "async_op", "timeout", "input_split_sizes", "output_split_sizes")
_LAYOUT = attrgetter("shape", "dtype")


def flat(value: Any) -> list[torch.Tensor]:
    if not isinstance(value, list):
        return [value]
    return [tensor for inner in value for tensor in inner] if value and isinstance(value[0], list) else value


class Operator:
    def __init__(self, schema_name: str) -> None:
        self.schema_name, self.name = schema_name, NAMES[schema_name]
        self.overload = getattr(torch.ops.c10d, schema_name).default
        arguments = self.overload._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.defaults = [argument.default_value for argument in arguments]
        self.group_at = self.names.index("process_group")
        self.reduction_at = self.names.index("reduce_op") if "reduce_op" in self.names else None
        self._is_setting = [name in SETTINGS for name in self.names]

    def tensors(self, args: tuple) -> list[torch.Tensor]:
        """The results first, then the inputs."""
        return flat(args[0]) if self.group_at == 1 else flat(args[0]) + flat(args[1])

    def reduction(self, args: tuple) -> str:
        """Empty if there is none, or if torch does not tell."""
        number = self._reduction_number(args)
        return "" if number is None else torch.distributed.ReduceOp.RedOpType(number).name

    def _reduction_number(self, args: tuple) -> int | None:
        if not self.reduction_at:
            return None
        given = getattr(waits.acting_thread().options, "reduceOp", None)
        if given is not None:
            return hash(given)
        boxed = args[self.reduction_at]  # from C++: slow to read, and opaque in older releases
        return boxed._get_method("op")() if boxed._has_method("op") else None

    def fingerprint(self, args: tuple, tensors: list[torch.Tensor], in_reducer: bool) -> tuple:
        """Equal for calls with an equal `signature`, and much quicker."""
        settings = compress(args, self._is_setting)
        return (
            self.schema_name,
            *map(_LAYOUT, tensors),
            *(map(str, settings) if self.name == "all_to_all" else settings),  # its sizes are lists
            # DDP's own reducer always sums.
            None if in_reducer and waits.acting_thread().options is None else self._reduction_number(args),
        )

    def signature(self, args: tuple, members: list[int]) -> Signature:
        given = dict(zip(self.names, [*args, *self.defaults[len(args) :]]))

        def global_rank(number: int | None) -> int | None:
            return members[number] if number is not None and 0 <= number < len(members) else number

        signature = Signature(
            self.name,
            sync=given.get("async_op") is False,
            timeout=given["timeout"] / 1000 if given.get("timeout", -1) > 0 else None,
            root=global_rank(given.get("root_rank")),
            peer=global_rank(given.get("dst", given.get("src"))),
            tag=given.get("tag", 0),
            reduction=self.reduction(args),
        )
        return signature if self.name.endswith("barrier") else self._with_payload(signature, args, given, len(members))

    def _with_payload(self, signature: Signature, args: tuple, given: dict[str, Any], size: int) -> Signature:
        results, inputs = flat(args[0]), flat(args[self.group_at - 1])
        own = results if self.name in ("scatter", "reduce_scatter") else inputs
        if not own:
            return signature
        count = sum(tensor.numel() for tensor in own)
        gives: list[int] = []
        takes: list[int] = []
        if self.schema_name == "alltoall_base_":
            gives = _split(inputs[0], given["input_split_sizes"], size)
            takes = _split(results[0], given["output_split_sizes"], size)
        elif self.schema_name in ("alltoall_", "allgather_", "reduce_scatter_"):
            gives = [tensor.numel() for tensor in inputs] if self.name != "all_gather" else []
            takes = [tensor.numel() for tensor in results] if self.name != "reduce_scatter" else []
        if self.name == "all_to_all" and gives:
            count = gives[0]
        return dataclasses.replace(
            signature,
            shape=tuple(own[0].shape),
            dtype=str(own[0].dtype).removeprefix("torch."),
            item_bytes=own[0].element_size(),
            count=count,
            gives=tuple(gives) if set(gives) - {count} else (),
            takes=tuple(takes) if set(takes) - {count} else (),
        )


def _split(tensor: torch.Tensor, rows: list[int], size: int) -> list[int]:
    row = math.prod(tensor.shape[1:])
    return [count * row for count in rows] if rows else [tensor.numel() // size] * size
