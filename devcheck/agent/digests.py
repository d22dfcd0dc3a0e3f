"""Four bytes that stand for a batch or a parameter, so that none of the user's data is stored."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import naming

MOST_ELEMENTS = 4_096  # of each tensor of a batch
MOST_TENSORS = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_batch(inputs: Any) -> int | None:
    tensors = [tensor for tensor, _ in zip(_tensors_in(inputs, 5), range(MOST_TENSORS))]
    return _digest(b"".join(map(_some_bytes, tensors))) if tensors else None


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if is_plain(value) and value.numel():
            yield value
    elif depth and not naming.is_module(value):
        is_sequence = isinstance(value, (list, tuple))
        parts = (
            value
            if is_sequence
            else value.values()
            if isinstance(value, Mapping)
            else dict(naming.members(value)).values()
        )
        for part in parts:
            yield from _tensors_in(part, depth - 1)


def is_plain(tensor: Any) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not wraps and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def _some_bytes(tensor: Any) -> bytes:
    flat = tensor.detach().reshape(-1)
    spread = flat[:: len(flat) // MOST_ELEMENTS | 1][: 2 * MOST_ELEMENTS].resolve_conj().contiguous().cpu()
    return ctypes.string_at(spread.data_ptr(), spread.numel() * spread.element_size())


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=4).digest(), "little")


def of_each(tensors: list[Any]) -> list[int]:
    """Of the sum of each one's bits. Unlike a sum of floats, that is the same on any hardware and in any order."""
    sums: dict[Any, list[tuple[int, Any]]] = {}
    for at, tensor in enumerate(tensors):
        if tensor is not None and is_plain(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            bits = real.detach().view(_INTEGERS[real.element_size()])
            sums.setdefault((bits.device, bits.dtype), []).append((at, bits.sum(dtype=bits.dtype)))
    digests = [0] * len(tensors)
    for found in sums.values():
        for (at, _), total in zip(found, torch.stack([total for _, total in found]).tolist()):
            digests[at] = _digest(b"%d" % total)
    return digests
