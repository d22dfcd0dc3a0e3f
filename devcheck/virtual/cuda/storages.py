"""A storage keeps its device through saving, loading, copying and being sent to another process."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing.reductions as reductions

from ...agent.patching import wrap
from ..machine import CPU
from ..tensors import places
from . import graphs

_BEFORE_TORCHS_OWN = 1


def _index(storage: Any) -> int:
    place = getattr(storage, "_untyped_storage", storage).__dict__.get("_place")
    return CPU if place is None else place.index


def _location(storage: Any) -> str | None:
    return None if _index(storage) == CPU else f"cuda:{_index(storage)}"


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    index = places.parse(torch.serialization._validate_device(location, "cuda"))
    return places.put_storage(storage, places.here(index or 0, "torch.load"))


def _move(storage: Any, index: int | None) -> Any:
    if index is None or index == _index(storage):
        return storage
    return places.put_storage(storage.clone(), places.here(index, "a storage's .to"))


def _clone(original: Callable[..., Any], storage: Any) -> Any:
    place = storage.__dict__.get("_place")
    return places.put_storage(original(storage), place) if place else original(storage)


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    graphs.record_launch(original, (storage, size), {})  # FSDP frees and allocates its parameters like this
    return places.put_storage(storage, storage._place) if "_place" in storage.__dict__ else storage


def _reduce(storage: Any) -> tuple:
    rebuild, arguments = reductions.reduce_storage(storage)
    return (rebuild, arguments) if _index(storage) == CPU else (_rebuild, (_index(storage), rebuild, arguments))


def _rebuild(index: int, rebuild: Callable[..., Any], arguments: tuple) -> Any:
    # Older releases of torch return a shared storage as an object that its tensors do not lead back to.
    storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(rebuild(*arguments)).untyped_storage()
    return places.put_storage(storage, places.here(index, "a tensor from another process"))


def install() -> None:
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _location, _restore)
    untyped = torch.UntypedStorage
    wrap(untyped, "clone", _clone)
    wrap(untyped, "resize_", _resize)
    untyped.cpu = lambda self: _move(self, CPU)
    untyped.cuda = lambda self, device=None, *_, **__: _move(self, places.parse("cuda" if device is None else device))
    untyped.to = lambda self, *, device, non_blocking=False: _move(self, places.parse(device))
    ForkingPickler.register(untyped, _reduce)
