"""A tree as bytes: a JSON outline, then the tensors' raw data. Reading one imports and unpickles nothing."""

import json
import math
import sys
from collections import UserDict, UserList, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import attributes, trees

ALIGNMENT = 16  # of the widest dtype
_BARE = frozenset((dict, list, tuple))
_PLAIN = frozenset((bool, int, float, str, type(None)))


class Encoder:
    def __init__(self) -> None:
        self.examples: dict[str, Any] = {}  # a container of each type, for classes that cannot be found by name
        self.gpu: torch.device | None = None
        self._pools: dict[tuple[torch.dtype, torch.device], list[Any]] = {}  # number, size, tensors

    def outline(self, node: Any, path: str = "tree") -> Any:
        if type(node) in _PLAIN:
            return node
        if isinstance(node, Tensor):
            return ["tensor", *self._pool(node, path), node.shape]
        if type(node) is list and len(node) > 1 and _are_rows(node):
            return ["rows", self.outline(torch.cat(node), path), [row.shape[0] for row in node]]
        if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufcSUMm":
            raw = torch.from_numpy(np.frombuffer(node.tobytes(), np.uint8).copy())
            return ["numpy", self.outline(raw), node.dtype.str, node.shape, isinstance(node, np.generic)]
        if isinstance(node, bytes):
            return ["bytes", node.hex()]
        if isinstance(node, torch.Size):
            return ["size", list(node)]
        if isinstance(node, torch.dtype | torch.device):
            return [type(node).__name__, str(node).removeprefix("torch.")]
        parts = trees.children(node)
        if parts is None:
            raise TypeError(f"{path} is a {type(node).__name__}, which cannot be sent: `register` its type")
        kind = _name(type(node))
        self.examples.setdefault(kind, node)
        parts = {key: part for key, part in parts.items() if key != trees.ENCODINGS}
        keys = None if trees.is_sequence(node) else [self.outline(key, f"a key of {path}") for key in parts]
        outlines = [self.outline(part, trees.below(path, key)) for key, part in parts.items()]
        return ["container", kind, keys, outlines, {} if type(node) in _BARE else self._traits(node, path)]

    def _traits(self, node: Any, path: str) -> dict[str, Any]:
        """What the receiver needs beside the parts, so that it takes nothing from a container of its own."""
        traits: dict[str, Any] = {"attributes": {}}
        for name, value in attributes.of(node).items():
            try:
                traits["attributes"][name] = self.outline(value, f"{path}.{name}")
            except (TypeError, RecursionError):
                owner = type(node).__name__
                raise TypeError(f"{path}.{name} cannot be sent: `register` {owner} with the parts to send") from None
        if isinstance(node, deque):
            traits["maxlen"] = node.maxlen
        if isinstance(node, defaultdict) and node.default_factory is not None:
            # Lambdas share a name, and their line tells them apart.
            line = getattr(getattr(node.default_factory, "__code__", None), "co_firstlineno", "")
            traits["factory"] = f"{_name(node.default_factory)}@{line}"
            self.examples.setdefault(traits["factory"], node)
        if getattr(node, "__dict__", None) is node:
            traits["items_are_attributes"] = True
        if trees.ENCODINGS in getattr(node, "__dict__", ()):
            traits["attributes"][trees.ENCODINGS] = None
        return traits

    def _pool(self, tensor: Tensor, path: str) -> tuple[int, int]:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or hasattr(tensor, "placements"):
            raise TypeError(f"{path} is not a plain, dense tensor")
        pool = self._pools.setdefault((tensor.dtype, tensor.device), [len(self._pools), 0, []])
        start = pool[1]
        pool[1] += tensor.numel()
        pool[2].append(tensor.reshape(-1))
        if tensor.is_cuda and self.gpu is None:
            self.gpu = tensor.device
        return pool[0], start

    def pack(self, outline: Any) -> list[Tensor]:
        """Runs of bytes, each a multiple of `ALIGNMENT` long."""
        data = [torch.cat(tensors).resolve_conj().view(torch.uint8) for _, _, tensors in self._pools.values()]
        kinds = [
            (str(dtype), device.type != "cpu", len(raw)) for (dtype, device), raw in zip(self._pools, data, strict=True)
        ]
        text = json.dumps([kinds, outline], separators=(",", ":")).encode()
        head = bytearray(len(text).to_bytes(ALIGNMENT, "little") + text.ljust(_aligned(len(text))))
        padded = [part for raw in data for part in (raw, raw.new_zeros(-len(raw) % ALIGNMENT))]
        return [torch.frombuffer(head, dtype=torch.uint8), *padded]


def _name(named: Any) -> str:
    return f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', '')}"


def _are_rows(items: list[Any]) -> bool:
    """Tensors that differ at most in length, as a metric's list state does, travel as one."""
    if not all(type(item) is Tensor and item.ndim and item.layout is torch.strided for item in items):
        return False
    first = items[0]
    if first.ndim == 1:
        return len({(item.dtype, item.device, item.ndim) for item in items}) == 1
    return len({(item.dtype, item.device, item.shape[1:], item.ndim) for item in items}) == 1


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _bytes(raw: Tensor) -> bytes:
    return raw.cpu().numpy().tobytes()


class Decoder:
    """Data that was on a CPU comes to this one, and data that was on a GPU to `gpu`."""

    def __init__(self, packed: Tensor, gpu: torch.device | None, examples: dict[str, Any]) -> None:
        length = int.from_bytes(_bytes(packed[:ALIGNMENT]), "little")
        kinds, self.outline = json.loads(_bytes(packed[ALIGNMENT : ALIGNMENT + length]))
        self._examples, self._pools = examples, []
        start = ALIGNMENT + _aligned(length)
        for dtype, on_gpu, size in kinds:
            target = (gpu or "cuda") if on_gpu and torch.cuda.is_available() else "cpu"
            raw = packed[start : start + size].to(target, copy=True)
            self._pools.append(raw.view(getattr(torch, dtype.removeprefix("torch."))))
            start += _aligned(size)

    def read(self, outline: Any) -> Any:
        match outline:
            case ["tensor", pool, start, shape]:
                return self._pools[pool][start : start + math.prod(shape)].view(shape)
            case ["rows", whole, lengths]:
                return list(self.read(whole).split_with_sizes(lengths))
            case ["numpy", raw, dtype, shape, is_scalar]:
                array = self.read(raw).numpy().view(dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["size", sizes]:
                return torch.Size(sizes)
            case ["dtype", name]:
                return getattr(torch, name)
            case ["device", name]:
                return torch.device(name)
            case ["container", kind, keys, parts, traits]:
                names = range(len(parts)) if keys is None else map(self.read, keys)
                items = dict(zip(names, map(self.read, parts), strict=True))
                return self._container(kind, items, keys is None, traits)
        return outline

    def _container(self, kind: str, parts: trees.Children, is_sequence: bool, traits: dict[str, Any]) -> Any:
        cls: Any = type(self._examples[kind]) if kind in self._examples else _loaded_class(kind)
        if cls is dict:
            return parts
        if cls is list or cls is tuple:
            return cls(parts.values())
        if registered := next((trees.registered[base] for base in cls.__mro__ if base in trees.registered), None):
            return registered[1](parts)
        extra = {name: self.read(value) for name, value in traits["attributes"].items()}
        if issubclass(cls, list | tuple | deque | UserList):
            return attributes.assign(trees.new_sequence(cls, list(parts.values()), traits.get("maxlen")), extra)
        if issubclass(cls, dict | UserDict) and "items_are_attributes" not in traits:
            return self._mapping(cls, parts, extra, traits.get("factory"))
        if issubclass(cls, Mapping) and (kind in self._examples or issubclass(cls, dict)):
            return cls(parts)
        if hasattr(cls, "__dataclass_fields__"):
            return attributes.assign(object.__new__(cls), {**parts, **extra})
        return list(parts.values()) if is_sequence else parts

    def _mapping(self, cls: Any, parts: trees.Children, extra: dict[str, Any], factory: str | None) -> Any:
        made = attributes.assign(cls.__new__(cls), extra)
        if isinstance(made, UserDict):
            vars(made)["data"] = parts
            return made
        if factory is not None:
            example = self._examples.get(factory)
            if isinstance(example, defaultdict):
                made.default_factory = example.default_factory
            elif (found := _loaded_class(factory.partition("@")[0])) is not object:
                made.default_factory = found
        for key, part in parts.items():
            made[key] = part
        return made


def _loaded_class(kind: str) -> Any:
    """The class of that name, or `object` if this rank has not loaded it. It then arrives as a dict or list."""
    module, _, name = kind.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else object
