"""Finding what a metric's `update` hands to its `compute` outside `add_state`, where no sync would see it."""

import dis
import functools
import hashlib
import inspect
import itertools
from types import CodeType
from typing import Any

from torchmetrics import Metric

from .batches import move
from .wire import Encoder

ACCUMULATED = "accumulated"


def fingerprints(metric: Metric) -> dict[str, str]:
    """For each attribute that both methods use: a hash of its value, or `ACCUMULATED` if `update` adds to it."""
    kind: Any = type(metric)
    shared, accumulated = _shared_names(kind)
    held = {**vars(metric), **metric._buffers} if shared else {}
    found = {}
    for name in shared:
        if name in held and name not in metric._defaults:
            found[name] = ACCUMULATED if name in accumulated and metric._update_count else _hash(held[name])
    return found


def _hash(value: Any) -> str:
    try:
        encoder = Encoder()
        parts = encoder.pack(encoder.outline(sorted(value) if isinstance(value, set) else move(value, "cpu")))
    except Exception:  # it is no data, but a function, a model or the like
        return ""
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()


@functools.lru_cache(256)
def _shared_names(kind: Any) -> tuple[list[str], set[str]]:
    updating, computing = _code(kind, "update"), _code(kind, "compute")
    written, read = ({name for code in codes for name in code.co_names} for codes in (updating, computing))
    accumulated = {
        store.argval
        for code in updating
        for operation, store in itertools.pairwise(_instructions(code))
        if store.opname == "STORE_ATTR" and (operation.opname == "INPLACE_ADD" or operation.argrepr == "+=")
    }
    return sorted(written & read - {"_update_count", "_computed"}), accumulated


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Without those that only reorder the stack, which differ between Python's releases."""
    return [each for each in dis.get_instructions(code) if each.opname not in ("SWAP", "ROT_TWO", "EXTENDED_ARG")]


def _code(kind: Any, method: str) -> list[CodeType]:
    """The code of a method and of the methods it names, in the classes that are not torchmetrics' or torch's."""
    own = [vars(cls) for cls in kind.__mro__ if cls.__module__.partition(".")[0] not in ("torchmetrics", "torch")]
    names, codes = [method], []
    for name in names:  # it grows
        members = [getattr(each[name], "fget", each[name]) for each in own if name in each]
        pending = []
        for function in filter(inspect.isfunction, members):
            pending.append(inspect.unwrap(function).__code__)
            if name not in pending[-1].co_names:
                break  # it does not call the method that it overrides
        for code in pending:  # and so does this, by comprehensions and inner functions
            codes.append(code)
            pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            names += [each for each in code.co_names if each not in names]
    return codes
