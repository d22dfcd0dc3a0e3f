"""After an error about devices: which tensor is in the wrong place, and what holds it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any, NamedTuple

from ....frameworks.ownership import OWN, USER
from ....protocol.values import Misplaced
from ... import hooks, objects, stacks
from ...devices import Devices

MOST_VISITED, DEPTH = 5_000, 5
_REPLICAS = "torch.nn.parallel.parallel_apply"
_REGISTRIES = ("_modules", "_parameters", "_buffers", "_former_parameters", "_defaults")
_ABOUT_DEVICES = re.compile(r"device|cpu|cuda|gpu", re.IGNORECASE)

Chain = list[tuple[str, Any]]  # a variable, then each step into it, with the value reached
_last_operands: list[Any] = ["", []]


class Operand(NamedTuple):
    device: str
    place: Any  # on virtual GPUs, shared by all that derives from one line's data
    address: int

    @classmethod
    def of(cls, tensor: Any, devices: Devices) -> Operand:
        torch = sys.modules["torch"]
        with torch._C.DisableTorchFunction():
            dense = tensor.layout is torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            address = tensor.untyped_storage()._cdata if dense else id(tensor)
            return cls(devices.name_of(tensor) or str(tensor.device), devices.place_of(tensor), address)


def install(devices: Devices) -> None:
    hooks.explain_error.append(functools.partial(_explain, devices))


def with_operands(error: Exception, tensors: list[Any], devices: Devices) -> Exception:
    """Virtual GPUs know which tensors clashed. Nothing is stored on the error, which may be pickled."""
    _last_operands[:] = [str(error), [Operand.of(tensor, devices) for tensor in tensors]]
    return error


def _explain(devices: Devices, error: BaseException, message: str) -> Misplaced | None:
    torch = sys.modules.get("torch")
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    if torch is None or not frames or not _ABOUT_DEVICES.search(message):
        return None
    frames += [(frame, frame.f_lineno) for frame in stacks.walk(frames[-1][0].f_back)]
    frames = [(frame, line) for frame, line in frames if stacks.owner(frame) != OWN]
    operands = _last_operands[1] if message and _last_operands[0].startswith(message) else []
    # Real GPUs do not say which tensors clashed: take those that the failing line names.
    operands = operands or [Operand.of(chain[-1][1], devices) for chain, named in _tensors_near(*frames[0]) if named]
    if not operands:
        return None
    current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else ""
    replica = next((stacks.variables(frame) for frame, _ in frames if stacks.module_of(frame) == _REPLICAS), None)
    if replica is not None and isinstance(replica.get("device"), int):  # its thread has left that device by now
        current = f"cuda:{replica['device']}"
    wrong = min(operands, key=lambda operand: (operand.device != "cpu", operand.device == current))
    other = next((operand.device for operand in operands if operand.device != wrong.device), "")
    found = Misplaced(wrong.device, other, in_replica=replica is not None)
    if wrong.place:
        found = dataclasses.replace(found, how=wrong.place.how, origin=wrong.place.frame)
    if chain := _holder(frames, wrong, devices):
        why, depth = _why(chain)
        name, holder = ("".join(step for step, _ in steps) for steps in (chain, chain[:depth]))
        holder_type = type(chain[depth - 1][1]).__name__
        found = dataclasses.replace(found, name=name, why=why, holder=holder, holder_type=holder_type)
    return found


def _holder(frames: list[tuple[FrameType, int]], wrong: Operand, devices: Devices) -> Chain:
    """The way to the tensor itself, wherever it is held; or else one that the line names and that it derives from."""
    exact, related = [], []
    for frame, line in frames:
        for chain, named in _tensors_near(frame, line) if stacks.owner(frame) == USER else ():
            candidate = Operand.of(chain[-1][1], devices)
            if candidate.address == wrong.address:
                exact.append(chain)
            elif named and candidate[:2] == wrong[:2] and (wrong.device == "cpu" or _why(chain)[0] != "module"):
                related.append(chain)
    # A holder that explains the fault says more than the variable that the tensor was last passed in.
    explaining = [chain for chain in [*exact, *related] if _why(chain)[0]]
    return next(iter(explaining or exact or related), [])


def _why(chain: Chain) -> tuple[str, int]:
    """What kept the tensor from being moved, and how many steps of the chain lead to that."""
    values = [value for _, value in chain]
    modules = [at for at, value in enumerate(values) if objects.is_module(value)]
    for at in modules:
        owner, held = values[at], values[at + 1]
        if type(held) in (list, tuple, dict) and any(later > at for later in modules):
            return "plain-container", at + 2
        name = chain[at + 1][0][1:]
        registered = (objects.fields(owner).get(registry, ()) for registry in _REGISTRIES)
        if not any(name in registry for registry in registered):
            return ("plain-attribute", at + 2) if not objects.is_module(held) else ("module", at + 2)
    if modules:
        is_metric = "_defaults" in objects.fields(values[modules[-1]])
        return ("metric", modules[-1] + 1) if is_metric else ("module", modules[-1 if chain[0][0] == "self" else 0] + 1)
    for at, value in enumerate(values[:-1]):
        if type(value).__module__ not in ("builtins", "collections") and chain[at][0] != "self":
            return "movable" if hasattr(type(value), "to") else "immovable", at + 1
    return "", len(chain)


def _tensors_near(frame: FrameType, line: int) -> list[tuple[Chain, bool]]:
    """The tensors within reach of a frame's variables, and whether the line names each. Those it names come first."""
    is_users = stacks.owner(frame) == USER
    words = set(re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, line)))
    if not is_users:  # a library's line may be one of several in a call
        words |= set(frame.f_code.co_varnames[: frame.f_code.co_argcount + 1])
    own = stacks.variables(frame)
    variables = {**own, **(frame.f_globals if is_users else {}), **own}
    queue = collections.deque([item] for item in sorted(variables.items(), key=lambda item: item[0] not in words))
    found: list[tuple[Chain, bool]] = []
    seen: set[int] = set()
    while queue and len(seen) < MOST_VISITED:
        chain = queue.popleft()
        value = chain[-1][1]
        if issubclass(type(value), sys.modules["torch"].Tensor):
            telling = chain[:2] if chain[0][0] == "self" else chain[:1]
            found.append((chain, all(step.lstrip(".") in words for step, _ in telling)))
        elif id(value) not in seen and len(chain) < DEPTH:
            seen.add(id(value))
            queue.extend([*chain, member] for member in objects.members(value))
    return sorted(found, key=lambda pair: not pair[1])
