"""What Triton's interpreter lacks, or gets wrong without a word: bfloat16, and CUDA's library of functions."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...agent.patching import wrap

_SAME_AS_TORCHS = """abs acos acosh add asin asinh atan atan2 atanh ceil copysign cos cosh div erf erfc erfinv exp exp2
    expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 mul nextafter pow rsqrt signbit sin sinh sqrt sub tan
    tanh trunc""".split()
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_AS_TORCHS},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    "divide": torch.div,
    "rcp": torch.reciprocal,
    "llrint": lambda x: x.round().long(),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "fma": lambda x, y, z: x * y + z,
}


def _handle(data: Any, dtype: Any) -> Any:
    return sys.modules["triton.runtime.interpreter"].TensorHandle(data, dtype)


def _is_narrow(value: Any) -> bool:
    return type(value).__name__ == "TensorHandle" and value.dtype.scalar.is_bf16()


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    return _handle((value.data.astype("uint32") << 16).view("float32"), sys.modules["triton.language"].float32)


def _narrowed(data: Any) -> Any:
    rounded = torch.tensor(data, dtype=torch.float32, device="cpu").bfloat16()
    return _handle(rounded.view(torch.uint16).numpy(), sys.modules["triton.language"].bfloat16)


def _compute(original: Callable[..., Any], builder: Any, /, *args: Any) -> Any:
    result = original(builder, *map(_widened, args))
    return _narrowed(result.data) if any(map(_is_narrow, args)) and result.data.dtype.kind == "f" else result


def _cast(original: Callable[..., Any], builder: Any, source: Any, target: Any, /, *args: Any) -> Any:
    if target.scalar.is_bf16() and not source.dtype.scalar.is_fp8():
        return _narrowed(_widened(source).data)
    return original(builder, _widened(source), target, *args)


def _reduce(original: Callable[..., Any], reduction: Any, given: Any) -> Any:
    """Sums, maxima and scans go straight to NumPy."""
    language = sys.modules["triton.language"]
    operands = given if isinstance(given, tuple) else (given,)
    if not operands[0].dtype.is_bf16():
        return original(reduction, given)
    results = original(reduction, (operands[0].to(language.float32), *operands[1:]))
    first, *others = results if isinstance(results, (tuple, list)) else (results,)
    return (first.to(language.bfloat16), *others) if isinstance(given, tuple) else first.to(language.bfloat16)


def add_bfloat16(interpreter: Any) -> None:
    """NumPy has no such type, and the interpreter would compute with its bits as integers."""
    builder = interpreter.InterpreterBuilder
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        wrap(builder, name, _compute)
    for name in ("cast_impl", "create_fp_to_fp"):
        wrap(builder, name, _cast)
    wrap(builder, "create_dot", lambda original, self, *args: original(self, *map(_widened, args)))
    wrap(interpreter.ReduceOps.__base__, "apply", _reduce)
    builder.get_bf16 = lambda self, value: _narrowed([value])


def _call_libdevice(name: str, /, *args: Any, **_: Any) -> Any:
    language = sys.modules["triton.language"]
    function = _LIBDEVICE.get(re.sub(r"^fast_(\w+)f$|_r[nzdu]$", r"\1", name))
    if function is None:
        raise NotImplementedError(f"the interpreter has no `libdevice.{name}`")
    values = [each.handle.data if isinstance(each, language.tensor) else getattr(each, "value", each) for each in args]
    result = function(*(torch.tensor(each, device="cpu") for each in values))
    dtype = getattr(language, "int1" if result.dtype is torch.bool else str(result.dtype).removeprefix("torch."))
    is_block = any(isinstance(each, language.tensor) and each.type.is_block() for each in args)
    kind = language.block_type(dtype, list(result.shape)) if is_block else dtype
    return language.tensor(_handle(torch.atleast_1d(result).numpy(), dtype), kind)


def add_libdevice(module: Any) -> None:
    """Its functions are empty, for the compiler to fill."""
    for name, value in list(vars(module).items()):
        if getattr(value, "__module__", "") == module.__name__:
            setattr(module, name, functools.update_wrapper(functools.partial(_call_libdevice, name), value))
