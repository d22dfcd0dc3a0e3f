"""Four bytes that stand for a batch or a parameter, so that none of the user's data is stored."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import hashlib
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

import torch

from ... import objects
from ...objects import is_a
from . import readback

MOST_ELEMENTS = 4_096  # of each tensor, array or text in a batch
MOST_TENSORS, MOST_ITEMS, MOST_VALUES, DEPTH = 32, 32, 2_000, 6  # items: of one container
MOST_PARTS, GLIMPSED_ELEMENTS = 8, 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CODE = (FunctionType, BuiltinFunctionType, MethodType, type, enum.Enum, torch.nn.Module, torch.dtype, torch.device)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keeps the agent's operators from autograd, the profiler, and the user's modes and tensor subclasses."""
    is_profiled = torch._C._autograd._profiler_enabled()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        try:
            if is_profiled:
                torch._C._autograd._enable_record_function(False)
            yield
        finally:
            if is_profiled:
                torch._C._autograd._enable_record_function(True)


class _Unreadable(Exception):
    pass


def of_batch(batch: Any) -> Callable[[], int] | None:
    """Like `of_each`, it gives a function to call once `readback` has the values.

    None if the batch is empty, or if a part of it cannot be read without running the user's code.
    """
    leaves: list[Any] = []
    try:
        _collect(batch, DEPTH, leaves)
    except _Unreadable:
        return None
    content = b"\0".join(each for each in leaves if type(each) is bytes)
    copies = [
        _some_elements(each) for each in _spread([each for each in leaves if type(each) is not bytes], MOST_TENSORS)
    ]
    if not copies and not content:
        return None
    return lambda: _digest(content + b"".join(map(_bytes_of, copies)))


def of_parts(batch: Any) -> list[Callable[[], int] | None]:
    """Of each of a batch's parts, such as its images and its labels."""
    is_container = is_a(batch, (list, tuple, dict))
    return [of_batch(part) for part in (_parts(batch)[:MOST_PARTS] if is_container else [batch])]


def _collect(value: Any, depth: int, leaves: list[Any]) -> None:
    """Add the tensors in a value, and the bytes of all else that is data."""
    numpy = sys.modules.get("numpy")
    if value is None or is_a(value, _CODE) or len(leaves) >= MOST_VALUES or not depth:
        return
    if is_a(value, torch.Tensor):
        if not is_plain(value):
            raise _Unreadable
        leaves += [value] * bool(value.numel())
    elif type(value) in (str, bytes):
        leaves.append(repr(value[:: len(value) // MOST_ELEMENTS + 1]).encode())
    elif type(value) in (int, float, bool, complex):
        leaves.append(b"%d" % hash(value) if value == value else b"nan")
    elif numpy and is_a(value, (numpy.ndarray, numpy.generic)):
        array = numpy.asarray(value)
        part = array.flat[:: array.size // MOST_ELEMENTS + 1]
        _collect(part.tolist(), depth - 1, leaves) if array.dtype.hasobject else leaves.append(part.tobytes())
    else:
        for part in _spread(_parts(value), MOST_ITEMS):
            _collect(part, depth - 1, leaves)


def _parts(value: Any) -> list[Any]:
    kind: Any
    for kind in (list, tuple):
        if is_a(value, kind):
            return list(kind.__iter__(value))
    if is_a(value, dict):
        return list(dict.values(value))
    parts = list(objects.fields(value).values())
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            with contextlib.suppress(AttributeError):
                parts += [slot.__get__(value)] if type(slot) is MemberDescriptorType else []
    if not parts:
        raise _Unreadable
    return parts


def _spread(values: list[Any], most: int) -> list[Any]:
    return values[:: -(-len(values) // most) or 1]


def is_plain(tensor: Any) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not wraps and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def _some_elements(tensor: Any) -> Any:
    tensor = torch.Tensor.detach(tensor)
    while not tensor.is_contiguous() and tensor.numel() > 2 * MOST_ELEMENTS:  # flattening would copy all of it
        longest = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(slice(None),) * longest + (slice(None, None, 3),)]
    flat = tensor.reshape(-1)
    spread = flat[:: len(flat) // MOST_ELEMENTS | 1][: 2 * MOST_ELEMENTS].resolve_conj()
    return readback.copy(spread.clone(memory_format=torch.contiguous_format))


def _bytes_of(copy: Any) -> bytes:
    return ctypes.string_at(copy.data_ptr(), copy.nbytes)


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


def glimpse(parameter: Any) -> Any:
    """A few elements, copied to the host. That is cheap enough for every step, and takes no memory on a GPU."""
    is_dense = parameter.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense(parameter)
    count = min(parameter.numel() if is_dense else 1, GLIMPSED_ELEMENTS)
    elements = parameter.as_strided((count,), (1,))
    return readback.copy(elements) if elements.is_cuda else elements.clone()


def of_glimpses(glimpses: list[Any]) -> Callable[[], list[int]]:
    return lambda: [_digest(_bytes_of(each)) for each in glimpses]


def of_number(value: Any) -> Callable[[], float] | None:
    """A learning rate or a logged value is kept as it is. None if it is no plain number."""
    numpy = sys.modules.get("numpy")
    if is_a(value, torch.Tensor) and is_plain(value) and value.numel() == 1:
        return readback.copy(value.detach().clone()).__float__
    is_number = type(value) in (int, float) or (numpy and is_a(value, (numpy.floating, numpy.integer)))
    is_array = numpy and type(value) is numpy.ndarray and value.size == 1 and value.dtype.kind in "fiu"
    return float(value.item() if is_array else value).__float__ if is_number or is_array else None
