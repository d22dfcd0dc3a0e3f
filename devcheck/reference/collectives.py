"""A whole tree across the ranks, in one collective when it is small and in two otherwise."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import trees
from .combining import combine
from .reductions import Operation, reduce_values, require_known
from .wire import ALIGNMENT, Decoder, Encoder

T = TypeVar("T")

FIRST_BYTES = 16 << 10  # the first collective carries each tree's size and this much of it, which is all of a small one


class SyncError(RuntimeError):
    """The ranks disagree beyond repair. Every rank raises it, with the same message, and the group stays usable."""


def is_distributed(group: Any = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def all_gather(tree: T, group: Any = None) -> list[T]:
    """Every rank's tree, in rank order and detached. The trees may differ in anything, and a rank may pass None."""
    with torch.no_grad():
        encoder = Encoder()
        try:
            packed = encoder.pack({"tree": encoder.outline(tree)})
        except Exception as error:  # the other ranks will wait for this one, so it sends the error in place of its tree
            packed = Encoder().pack({"error": str(error)})
        received = _exchange(packed, encoder.gpu, group)
        decoders = [Decoder(each, encoder.gpu, encoder.examples) for each in received]
        for rank, decoder in enumerate(decoders):
            if "error" in decoder.outline:
                raise SyncError(f"on rank {rank}, {decoder.outline['error']}")
        return [decoder.read(decoder.outline["tree"]) for decoder in decoders]


def _exchange(parts: list[Tensor], gpu: torch.device | None, group: Any) -> list[Tensor]:
    if not is_distributed(group):
        return [torch.cat([part.cpu() for part in parts])]
    takes_cpu = "cpu:" in dist.get_backend_config(group)
    device = torch.device("cpu") if takes_cpu else gpu or torch.device("cuda", torch.cuda.current_device())
    size = ALIGNMENT + sum(map(len, parts))
    prefix = torch.tensor([size, 0], dtype=torch.int64, device="cpu").view(torch.uint8)
    own = torch.cat([part.to(device) for part in (prefix, *parts)])
    firsts = _all_gather_bytes(own[:FIRST_BYTES], FIRST_BYTES, group)
    sizes = firsts[:, :8].contiguous().view(torch.int64).flatten().tolist()
    if max(sizes) <= FIRST_BYTES:
        return [first[ALIGNMENT:size] for first, size in zip(firsts, sizes, strict=True)]
    wholes = _all_gather_bytes(own, max(sizes), group)
    return [whole[ALIGNMENT:size] for whole, size in zip(wholes, sizes, strict=True)]


def _all_gather_bytes(own: Tensor, size: int, group: Any) -> Tensor:
    rows = own.new_empty(dist.get_world_size(group), size)
    dist.all_gather(list(rows), torch.nn.functional.pad(own, (0, size - len(own))), group)
    return rows


def all_reduce(tree: T, op: Operation = "sum", group: Any = None) -> T:
    """The sum, mean, min or max of each leaf, over the ranks that have it, and on the device where this rank has it."""
    operations, gathered = zip(*all_gather((op, tree), group), strict=True)
    try:
        agreed = require_known(operations)
        reduced = combine(list(gathered), lambda values, _, path: reduce_values(values, None, agreed, path))
    except ValueError as error:
        raise SyncError(f"the ranks' trees cannot be reduced: {error}") from None
    return placed_like(reduced, tree)


def placed_like(node: Any, local: Any) -> Any:
    if isinstance(node, Tensor):
        return node.to(local.device) if isinstance(local, Tensor) else node
    parts, own = trees.children(node), trees.children(local)
    if not parts or not own:
        return node
    return trees.rebuild(node, {key: placed_like(part, own.get(key)) for key, part in parts.items()})
