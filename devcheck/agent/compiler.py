"""Keeps `torch.compile` out of the agent's code."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from . import patching
from .patching import release
from .writing.journal import contained

_PREFIX = f"{__package__}."


def hide_from_compiler(*functions: Any) -> None:
    """Keep `torch.compile` from compiling these functions, and all that they call."""
    _skip((function.__code__ for function in functions), with_callees=True)


def hide_agent() -> None:
    """What a wrapper calls of the user's is still compiled. All contained functions share one code object."""
    patching.is_traced = sys.modules["torch"].compiler.is_dynamo_compiling
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]
    _skip({code for module in modules for code in _codes_in(vars(module).values())} - _hidden, with_callees=False)
    hide_from_compiler(contained(print))


def _codes_in(values: Iterable[Any]) -> Iterator[CodeType]:
    for value in list(values):
        if type(value) is CodeType:
            yield value
            yield from _codes_in(value.co_consts)
        elif type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith(_PREFIX):
            yield from _codes_in([value.__code__])
        elif type(value) is type and value.__module__.startswith(_PREFIX):
            yield from _codes_in(vars(value).values())


_hidden: set[CodeType] = set()


def _skip(codes: Iterable[CodeType], with_callees: bool) -> None:
    frames, has_strategies = sys.modules["torch"]._C._dynamo.eval_frame, release() >= (2, 7)
    for code in codes:
        _hidden.add(code)
        if has_strategies:
            callees = frames._FrameAction.SKIP if with_callees else frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
        else:
            frames.skip_code(code)
