"""Digests of what a data set holds for each sample, read from its fields. No sample is loaded."""

from __future__ import annotations

import pathlib
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from ....protocol.training import Column
from ....protocol.values import Stack
from ... import objects
from ..origins import lines
from . import digests

MOST_ENTRIES, MOST_ELEMENTS, MOST_COLUMNS = 200_000, 1 << 24, 8
MOST_INDICES = 4_096
_TEXT = (str, pathlib.PosixPath)

Pending = Callable[[], Column]  # to be called once the values have come from the GPU


def of(dataset: Any, total: int, ranks: int) -> tuple[list[Pending], Stack]:
    """Also the line that split it, if it is a `Subset`. `total` is its length, rounded to a multiple of `ranks`."""
    if type(dataset) is Subset:
        return _of_split(dataset.indices), lines.of(dataset)
    if type(dataset) is TensorDataset:
        held = {f"tensors[{at}]": each for at, each in enumerate(dataset.tensors)}
    else:
        held = {"": dataset} if type(dataset) in (list, torch.Tensor) else objects.fields(dataset)
    found = (_column(name, value, range(total - ranks + 1, total + ranks)) for name, value in list(held.items()))
    return list(filter(None, found))[:MOST_COLUMNS], ()


def _of_split(indices: Any) -> list[Pending]:
    is_array = (type(indices) is torch.Tensor and indices.is_cpu) or type(indices).__name__ == "ndarray"
    if not is_array and type(indices) not in (list, range):
        return []
    head = indices[:MOST_INDICES].tolist() if is_array else indices[:MOST_INDICES]
    if not all(type(each) is int or type(each).__module__ == "numpy" for each in head):
        return []
    column = Column("indices", "split", zlib.crc32(repr(list(map(int, head))).encode()), 0)
    return [lambda: column]


def _column(name: str, value: Any, lengths: range) -> Pending | None:
    if type(value) is torch.Tensor and digests.is_plain(value) and value.dim() and len(value) in lengths:
        if value.numel() > MOST_ELEMENTS or not (ordered := digests.of_batch(value)):
            return lambda: Column(name, "numbers", 0, 0)  # which counts as equal on every rank
        unordered, is_data = digests.of_each([value]), value.is_floating_point() or value.dim() > 1
        return lambda: Column(name, "data" if is_data else "numbers", ordered(), unordered()[0])
    if type(value) not in (list, tuple) and type(value).__name__ != "ndarray":
        return None
    if getattr(value, "ndim", 1) == 0 or len(value) not in lengths:
        return None
    column = _of_entries(name, value)
    return lambda: column


def _of_entries(name: str, entries: Any) -> Column:
    """File names, alone or first in a tuple. What cannot be read counts as equal on every rank."""
    heads = [each[0] if type(each) is tuple and each else each for each in entries[:MOST_ENTRIES]]
    kinds = set(map(type, heads))
    if len(entries) > MOST_ENTRIES or not (kinds <= set(_TEXT) or kinds == {int}):
        return Column(name, "numbers", 0, 0)
    codes = [zlib.crc32(str(each).encode(errors="replace")) for each in heads]
    return Column(name, "numbers" if int in kinds else "data", hash(tuple(codes)) % 2**32, sum(codes) % 2**32)
