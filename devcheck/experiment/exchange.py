"""What the job's ranks leave for the baseline: a file for each, of values by key, read one at a time."""

from __future__ import annotations

import collections
import ctypes
import functools
import glob
import io
import os
import pickle
import struct
import threading
import types
from typing import Any

import torch

from ..agent.writing.journal import journal
from ..protocol import environment
from ..protocol.comparison import Caveat, CaveatRecord

IS_BASELINE = os.environ.get(environment.SIDE) == "baseline"
IS_VIRTUAL = bool(os.environ.get(environment.VIRTUAL_GPUS))
_FOLDER = os.environ.get(environment.EXCHANGE, "")
_FULL = os.path.join(_FOLDER, "full")
_LENGTHS = struct.Struct("QQ")


class Progress:
    step = 0  # of all optimizers together
    backwards = 0
    is_over = False
    loading = 0  # calls of a loader that are under way


progress = Progress()
_writing = threading.Lock()
_said: set[tuple] = set()


def say(caveat: Caveat, detail: str = "") -> None:
    if (caveat, detail) not in _said:
        _said.add((caveat, detail))
        journal.write(CaveatRecord(caveat, detail, progress.step))


def rank() -> int:
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return environment.rank_in(os.environ) or 0


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], is_cuda: bool) -> Any:
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(shape).cuda() if is_cuda else flat.view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way would save the whole data set that a row is a view of."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
            return NotImplemented
        dense = value.detach().cpu().resolve_conj().contiguous()
        memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
        memory.owner = dense
        data = pickle.PickleBuffer(memory) if dense.nbytes else bytearray()
        return _tensor, (data, value.dtype, tuple(value.shape), value.is_cuda)


def _parts(value: Any) -> list[memoryview]:
    """A large tensor is one of them, and is not copied."""
    parts: list[memoryview] = []
    _Pickler(types.SimpleNamespace(write=lambda part: parts.append(memoryview(part).cast("B"))), 5).dump(value)
    return parts


def encoded(value: Any) -> bytes:
    """Equal for equal samples."""
    return b"".join(_parts(value))


@functools.cache
def _file_of(pid: int) -> Any:
    return io.FileIO(os.path.join(_FOLDER, f"{pid}.values"), "a")


def put(key: tuple, value: Any) -> None:
    name, parts = pickle.dumps(key), _parts(value)
    with _writing:
        for rest in (memoryview(_LENGTHS.pack(len(name), sum(map(len, parts))) + name), *parts):
            while rest:
                rest = rest[_file_of(os.getpid()).write(rest) :]


def is_full() -> bool:
    """Asked between steps. Each rank looks at all files, and the first to find them too large tells the others."""
    used = sum(map(os.path.getsize, glob.glob(os.path.join(glob.escape(_FOLDER), "*.values"))))
    if used * (progress.step + 1) > int(os.environ[environment.MOST_BYTES]) * progress.step:
        io.FileIO(_FULL, "a").close()
    return os.path.exists(_FULL)


@functools.cache
def _index() -> dict[tuple, dict[int, tuple[Any, int]]]:
    """Where each key's latest value lies, by rank. A process that never stepped an optimizer is no rank."""
    index: dict[tuple, dict[int, tuple[Any, int]]] = collections.defaultdict(dict)
    for path in glob.glob(os.path.join(glob.escape(_FOLDER), "*.values")):
        file, size, places = io.FileIO(path), os.path.getsize(path), {}
        while len(head := file.read(_LENGTHS.size)) == _LENGTHS.size:
            name, length = _LENGTHS.unpack(head)
            if file.tell() + name + length > size:  # the rank was ended here
                break
            key = pickle.loads(file.read(name))
            places[key] = file, file.seek(length, os.SEEK_CUR) - length
        if ("rank",) in places:
            number = _read(*places["rank",])
            for key, place in places.items():
                index[key][number] = place
    return dict(index)


def _read(file: Any, offset: int) -> Any:
    with _writing, open(file.fileno(), "rb", closefd=False) as buffered:
        buffered.seek(offset)
        return pickle.load(buffered)


def has(key: tuple) -> bool:
    return key in _index()


def get(key: tuple) -> list[Any]:
    """From each rank that has it, in their order."""
    return [_read(*place) for _, place in sorted(_index().get(key, {}).items())]


def ranks() -> int:
    return len(_index().get(("rank",), ()))


class Counter:
    """Numbers the events of each kind within a step, so that one that only one run has shifts no later step's."""

    def __init__(self, name: str) -> None:
        self._name, self._step = name, -1
        self._counts: collections.Counter[tuple] = collections.Counter()

    def next_key(self, *kind: Any) -> tuple:
        if self._step != progress.step:
            self._step = progress.step
            self._counts.clear()
        self._counts[kind] += 1
        return self._name, self._step, *kind, self._counts[kind]
