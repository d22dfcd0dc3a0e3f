"""A call with tensors on several devices is checked where ATen checks it: at each operator that it comes down to.

Which operators check their arguments is read from `native_functions.yaml`, which torch ships.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode

from ...agent.patching import hide_own_frames
from ..machine import CPU
from . import places, rules

_COMPOSITE = (
    torch._C.DispatchKey.CompositeExplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional,
)


@functools.cache
def _declarations() -> dict[str, str]:
    """By `name.overload`."""
    text = (
        Path(torchgen.__file__).with_name("packaged").joinpath("ATen/native/native_functions.yaml").read_text("utf-8")
    )
    return {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("\n- func: ")}


@functools.cache
def _rule_for(operator: Any) -> rules.Rule | torch._C.DispatchKey:
    """Or, for an operator that only calls others, the key of the kernel that does so."""
    name = operator._schema.name.partition("::")[2]
    if listed := rules.listed_for_operator(name):
        return listed
    declared = _declarations().get(f"{name}.{operator._schema.overload_name}".rstrip("."), "")
    if re.search(r"\n  (structured|ufunc_inner_loop)|\n    (\w+, )*CUDA\b", declared):
        return rules.elementwise if "device_check: NoCheck" in declared else rules.strict
    composite = (key for key in _COMPOSITE if operator.has_kernel_for_dispatch_key(key))
    return next(composite, rules.numbers_anywhere)


class Unnoticed(TorchDispatchMode):
    """A mode that neither imports the compiler nor tells torch's Python that a mode is active."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def moves_no_data(operator: Any) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace in ("profiler", "prim")


def written_by(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if operator.namespace == "c10d" or "batch_norm" in operator._schema.name:  # their schemas do not say
        return list(args)
    named = {**dict(zip((each.name for each in operator._schema.arguments), args)), **kwargs}
    return [named.get(each.name) for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


class _Checking(Unnoticed):
    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator._schema.name.partition("::")[2]
        with torch._C.DisableTorchFunction():
            # What C++ makes on the way has no tag, and is taken to be where it is needed.
            given = rules.operands(args, kwargs, places.of)
            if len({each.place.index for each in given}) > 1:
                rule = _rule_for(operator)
                if isinstance(rule, torch._C.DispatchKey):
                    with self:
                        return operator._op_dk(rule, *args, **kwargs)
                place = rule(name, given)
            elif not given or _may_be_elsewhere(name, given, args, kwargs):
                return operator(*args, **kwargs)
            else:
                place = given[0].place
            return places.claim(operator(*args, **kwargs), places.unpinned(place))


def _may_be_elsewhere(name: str, given: list[rules.Operand], args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the result may be on another device than its tagged inputs. To C++ every device is the CPU."""
    if name == "_to_copy":
        return kwargs.get("device") is not None
    only_numbers = all(each.place.index == CPU and each.is_scalar for each in given)
    return only_numbers and len(given) < len(list(rules.tensors_in(args)))


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            with _Checking():
                return function(*args, **kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    return call
