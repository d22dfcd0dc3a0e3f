"""Four bytes that stand for a batch or a parameter, so that none of the user's data is stored."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import naming, readback

MOST_ELEMENTS = 4_096  # of each tensor of a batch
MOST_TENSORS = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_batch(inputs: Any) -> Callable[[], int] | None:
    """Like `of_each`, it gives a function to call once `readback` has the values."""
    parts = [_some_elements(tensor) for tensor in itertools.islice(_tensors_in(inputs, 5), MOST_TENSORS)]
    if not parts:
        return None
    return lambda: _digest(b"".join(ctypes.string_at(part.data_ptr(), part.nbytes) for part in parts))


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


def _some_elements(tensor: Any) -> Any:
    tensor = tensor.detach()
    while not tensor.is_contiguous() and tensor.numel() > 2 * MOST_ELEMENTS:  # flattening would copy all of it
        longest = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 3),)]
    flat = tensor.reshape(-1)
    spread = flat[:: len(flat) // MOST_ELEMENTS | 1][: 2 * MOST_ELEMENTS].resolve_conj()
    return readback.copy(spread.clone(memory_format=torch.contiguous_format))


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=4).digest(), "little")


def of_each(tensors: list[Any]) -> Callable[[], list[int]]:
    """Of the sum of each one's bits. Unlike a sum of floats, that is the same on any hardware and in any order."""
    sums: dict[Any, dict[int, Any]] = {}
    for at, tensor in enumerate(tensors):
        if tensor is not None and is_plain(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            integer = _INTEGERS[real.element_size()]
            sums.setdefault((real.get_device(), integer), {})[at] = real.view(integer).sum(dtype=integer)
    copies = [(list(found), readback.copy(torch.stack(list(found.values())))) for found in sums.values()]
    count = len(tensors)

    def read() -> list[int]:
        totals = {at: total for places, copy in copies for at, total in zip(places, copy.tolist())}
        return [_digest(b"%d" % totals[at]) if at in totals else 0 for at in range(count)]

    return read


def of_number(value: Any) -> Callable[[], float]:
    """A learning rate or a logged value is kept as it is."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return readback.copy(value.detach()).__float__
    return float(value.detach() if isinstance(value, torch.Tensor) else value).__float__
