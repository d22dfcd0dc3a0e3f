"""Each GPU has its own generator, so drawing there leaves the CPU's random numbers as a real GPU would."""

from __future__ import annotations

import functools
import secrets
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import Generator as RealGenerator

from ...agent.patching import wrap
from ..machine import CPU
from . import places, rules

DEFAULT_SEED = 67280421310721  # CUDA's
# Written in Python, so torch has no tag that says they draw.
COMPOSITES = {
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "gumbel_softmax",
    "multi_head_attention_forward",
    "kaiming_uniform_",
}

_swapping = threading.RLock()


def _check_state(state: Any) -> None:
    if places.index_of(state) != CPU or state.dtype is not torch.uint8:
        raise rules.refusal(TypeError, "RNG state must be a torch.ByteTensor", *rules.operands([state], {}))


def _get_host_state(original: Callable[[], Any]) -> Any:
    """Without a tag, backward would take it for a gradient on the GPU."""
    return places.put(original(), places.Place(CPU))


def _set_host_state(original: Callable[[Any], None], new_state: Any) -> None:
    if isinstance(new_state, torch.Tensor) and places.of(new_state):
        _check_state(new_state)
    original(new_state)


class GpuGenerator(RealGenerator):
    """Like CUDA's, its whole state is a seed and an offset."""

    def __new__(cls, index: int = 0) -> Any:
        return super().__new__(cls)

    def __init__(self, index: int = 0) -> None:
        self._index, self._seed, self._offset = index, DEFAULT_SEED, 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self._index)

    def manual_seed(self, seed: int) -> GpuGenerator:
        self._seed, self._offset = seed % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> GpuGenerator:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.tensor(list(struct.pack("QQ", self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> GpuGenerator:
        _check_state(state)
        self._seed, self._offset = struct.unpack("QQ", bytes(state.tolist()))
        return self

    def __reduce__(self) -> tuple:
        return torch.Generator, (self.device,), self.get_state()

    __setstate__ = set_state

    def next_seed(self) -> int:
        self._offset += 4
        return hash((self._seed, self._offset)) % 2**63


class _GeneratorType(type(RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, RealGenerator)


class Generator(RealGenerator, metaclass=_GeneratorType):
    def __new__(cls, device: Any = "cpu") -> Any:
        index = places.parse(device)
        return RealGenerator(device) if index is None or index == CPU else GpuGenerator(index)


@functools.cache
def draws(name: str) -> bool:
    return name in COMPOSITES or rules.has_tag(name, torch.Tag.nondeterministic_seeded)


def call(index: int, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = kwargs.get("generator") or next((each for each in args if isinstance(each, RealGenerator)), None)
    if given is not None and isinstance(given, GpuGenerator) != (index != CPU):
        wanted, found = ("cpu", "cuda") if index == CPU else ("cuda", "cpu")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")
    if index == CPU:
        return function(*args, **kwargs)
    if given is not None:
        RealGenerator.manual_seed(given, given.next_seed())
        return function(*args, **kwargs)
    host = torch.default_generator
    with _swapping:
        state = host.get_state()
        host.manual_seed(torch.cuda.default_generators[index].next_seed())
        try:
            return function(*args, **kwargs)
        finally:
            host.set_state(state)


def install() -> None:
    Generator.__module__ = "torch"
    torch.Generator = Generator
    for module in (torch, torch.random):
        wrap(module, "get_rng_state", _get_host_state)
        wrap(module, "set_rng_state", _set_host_state)
