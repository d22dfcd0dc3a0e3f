"""After an error about devices: which tensor is in the wrong place, and what holds it."""

from __future__ import annotations

import collections
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import gpus, naming, stacks

MOST_VISITED, DEPTH = 5_000, 5
_ABOUT_DEVICES = re.compile(r"device|cpu|cuda|gpu", re.IGNORECASE)

Chain = list[tuple[str, Any]]  # a variable, then each step into it, with the value reached
_last_operands: list[Any] = [None, []]


def with_operands(error: Exception, operands: list[tuple[str, Any]]) -> Exception:
    """Virtual GPUs know each operand's device and place. Nothing is stored on the error, which may be pickled."""
    _last_operands[:] = [str(error), operands]
    return error


def explain(error: BaseException) -> dict[str, Any] | None:
    torch = sys.modules.get("torch")
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
    if torch is None or not frames or not _ABOUT_DEVICES.search(str(error)):
        return None
    frames += [(frame, frame.f_lineno) for frame in stacks.walk(frames[-1][0].f_back)]
    frames = [(frame, line) for frame, line in frames if stacks.owner(frame) != stacks.OWN]
    with torch._C.DisableTorchFunction():
        operands = _last_operands[1] if _last_operands[0] == str(error) else []
        # Real GPUs do not say which tensors clashed: take those that the failing line names.
        suspects = [] if operands else [chain[-1][1] for chain in _tensors_named(*frames[0], torch)]
        operands = operands or [(_device(tensor), _place(tensor)) for tensor in suspects]
        if not operands:
            return None
        devices = list(dict.fromkeys(device for device, _ in operands))
        current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else ""
        wrong = min(devices, key=lambda device: (device != "cpu", device == current))
        place = next(place for device, place in operands if device == wrong)
        found = {"device": wrong, "other": next((device for device in devices if device != wrong), "")}
        if place is not None and place.frame:
            found.update(how=place.how, origin=place.frame)
        exact = [id(tensor) for tensor in suspects if _device(tensor) == wrong]
        return {**found, **_holder(frames, wrong, place, exact, torch)}


def _device(tensor: Any) -> str:
    return gpus.locate(tensor) or str(tensor.device)


def _place(tensor: Any) -> Any:
    return gpus.virtual.place_of(tensor) if gpus.virtual else None


def _holder(
    frames: list[tuple[FrameType, int]], wrong: str, place: Any, exact: list[int], torch: Any
) -> dict[str, Any]:
    own = [(frame, line) for frame, line in frames if stacks.owner(frame) == stacks.USER]
    chains = [
        chain
        for frame, line in own
        for chain in _tensors_named(frame, line, torch, or_any=place is not None)
        if _device(chain[-1][1]) == wrong and (place is None or _place(chain[-1][1]) is place)
    ]
    if not chains:
        return {}
    # A holder that explains the fault says more than the variable that the tensor was last passed in.
    chain = min(chains, key=lambda each: (bool(exact) and id(each[-1][1]) not in exact, _why(each)[0] == ""))
    why, steps = _why(chain)
    replicated = any(stacks.module_of(frame) == "torch.nn.parallel.parallel_apply" for frame, _ in frames)
    return {
        "name": "".join(step for step, _ in chain),
        "why": why,
        "holder": "".join(step for step, _ in chain[:steps]),
        "holder_type": type(chain[steps - 1][1]).__name__,
        "in_replica": replicated,
    }


def _why(chain: Chain) -> tuple[str, int]:
    """What kept the tensor from being moved, and how many steps of the chain lead to that."""
    values = [value for _, value in chain]
    modules = [at for at, value in enumerate(values) if naming.is_module(value)]
    for at in modules:
        owner, held = values[at], values[at + 1]
        if type(held) in (list, tuple, dict) and any(later > at for later in modules):
            return "plain-container", at + 2
        name = chain[at + 1][0][1:]
        registered = (owner._modules, owner._parameters, owner._buffers, vars(owner).get("_defaults", ()))
        if not any(name in registry for registry in registered):
            return ("plain-attribute", at + 2) if not naming.is_module(held) else ("module", at + 2)
    if modules:
        is_metric = "_defaults" in vars(values[modules[-1]])
        return ("metric", modules[-1] + 1) if is_metric else ("module", modules[-1 if chain[0][0] == "self" else 0] + 1)
    for at, value in enumerate(values[:-1]):
        if type(value).__module__ not in ("builtins", "collections") and chain[at][0] != "self":
            return "movable" if hasattr(type(value), "to") else "immovable", at + 1
    return "", len(chain)


def _tensors_named(frame: FrameType, line: int, torch: Any, or_any: bool = False) -> Iterator[Chain]:
    """The tensors within reach of the variables on a line, first those whose whole path stands there."""
    source = linecache.getline(frame.f_code.co_filename, line)
    words = set(re.findall(r"\w+", source))
    if stacks.owner(frame) != stacks.USER:  # a library's line may be one of many in a call
        words |= set(frame.f_code.co_varnames[: frame.f_code.co_argcount + 1])
    variables = {**(frame.f_globals if stacks.owner(frame) == stacks.USER else {}), **frame.f_locals}
    queue = collections.deque([(name, value)] for name, value in variables.items() if name in words or or_any)
    found: list[Chain] = []
    seen: set[int] = set()
    while queue and len(seen) < MOST_VISITED:
        chain = queue.popleft()
        value = chain[-1][1]
        if issubclass(type(value), torch.Tensor):
            found.append(chain)
        elif id(value) not in seen and len(chain) < DEPTH:
            seen.add(id(value))
            queue.extend([*chain, member] for member in naming.members(value))
    return iter(sorted(found, key=lambda chain: [step.strip(".[]'") not in words for step, _ in chain[:2]]))
