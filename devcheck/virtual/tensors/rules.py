"""CUDA's placement rules, with the errors that users know.

They are consulted only when a call's tensors are on more than one device. For a call that no table here lists,
dispatching.py chooses among them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...agent.probes.devices import placement
from ..machine import CPU
from . import places
from .places import Place, Tensor


class Operand(NamedTuple):
    tensor: Any
    place: Place
    argument: int | str  # its position or keyword

    @property
    def is_scalar(self) -> bool:
        with torch._C.DisableTorchFunction():
            return self.tensor.dim() == 0


Rule = Callable[[str, list[Operand]], Place]  # the place of the result


def operands(args: Any, kwargs: dict[str, Any], place_of: Callable[[Any], Any] = places.seen) -> list[Operand]:
    given: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    found = ((tensor, place_of(tensor), argument) for argument, value in given for tensor in tensors_in(value))
    return [Operand(tensor, place, argument) for tensor, place, argument in found if place is not None]


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)


def refusal(kind: type[Exception], message: str, *culprits: Operand) -> Exception:
    return placement.with_operands(kind(message), [each.tensor for each in culprits], places.DEVICES)


def _together(counted: list[Operand], message: str = "") -> Place:
    first = counted[0]
    for other in counted:
        if other.place.index != first.place.index:
            # The GPU is named first, as it is by the kernel that would have run.
            one, two = (other, first) if first.place.index == CPU else (first, other)
            devices = f"{one.place.device} and {two.place.device}"
            default = f"Expected all tensors to be on the same device, but found at least two devices, {devices}!"
            raise refusal(RuntimeError, message or default, one, two)
    return first.place


def _writes_to(name: str, operand: Operand) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") or name in _IN_PLACE_OPERATORS
    return operand.argument == "out" or (in_place and operand.argument == 0)


def strict(name: str, given: list[Operand]) -> Place:
    """Every tensor, even one without dimensions."""
    return _together([each for each in given if not _is_number(name, each)] or given[:1])


def _is_number(name: str, operand: Operand) -> bool:
    """Python's argument parser turns it into one."""
    return operand.argument in _NUMBERS or (operand.argument == 1 and operand.is_scalar and name in ("cat", "stack"))


def elementwise(name: str, given: list[Operand]) -> Place:
    """A CPU tensor without dimensions may be an input, and never the output."""
    data = [each for each in given if not (each.argument in _NUMBERS and each.is_scalar)]
    counted = [each for each in data if each.place.index != CPU or not each.is_scalar or _writes_to(name, each)]
    return _together(counted or data)


def _numbers_at(*positions: int) -> Rule:
    """Elementwise, but only these arguments may be CPU tensors without dimensions."""

    def rule(name: str, given: list[Operand]) -> Place:
        elementwise(name, given)
        return _together([each for each in given if each.argument not in positions or each.place.index != CPU])

    return rule


def filling(name: str, given: list[Operand]) -> Place:
    """A GPU tensor takes its value, the last argument, from any device."""
    has_value = len(given) == 3 and given[0].place.index != CPU
    return _together(given[:2] if has_value else given)


def selecting(name: str, given: list[Operand]) -> Place:
    """`where` moves tensors without dimensions to the GPU of the others."""
    first_on_gpu = next(each for each in given if each.place.index != CPU)
    return _together([first_on_gpu, *(each for each in given if not each.is_scalar or each.argument == "out")])


def numbers_anywhere(name: str, given: list[Operand]) -> Place:
    """After the first, a tensor without dimensions may stand for a size or a number, from any device."""
    counted = [each for each in given if not each.is_scalar or (each is given[0] and each.place.index != CPU)]
    return _together(counted or given[:1])


def anywhere(name: str, given: list[Operand]) -> Place:
    return given[0].place


def convolution(name: str, given: list[Operand]) -> Place:
    input, weight = [*given, given[0]][:2]
    if input.place.index == CPU or weight.place.index != CPU:
        return numbers_anywhere(name, given)
    message = f"Input type ({type_name(input.tensor)}) and weight type ({type_name(weight.tensor)}) should be the same"
    return _together([input, weight], message)


def type_name(tensor: Any) -> str:
    with torch._C.DisableTorchFunction():
        name = torch._C.TensorBase.type(tensor)
    return name if places.index_of(tensor) == CPU else name.replace("torch.", "torch.cuda.", 1)


def indexing(name: str, given: list[Operand]) -> Place:
    """Indices may be on the CPU."""
    indexed = given[0]
    for index in given[1:]:
        if not _is_integer(index) and index.place.index not in (CPU, indexed.place.index):
            message = (
                f"indices should be either on cpu or on the same device as the indexed tensor ({indexed.place.device})"
            )
            raise refusal(RuntimeError, message, indexed, index)
    return indexed.place


def assigning(name: str, given: list[Operand]) -> Place:
    """Indices are moved, and so is a single value. A slice takes any values, as that is a `copy_`."""
    values = [each for each in given if each.argument in (2, "values") and not each.is_scalar]
    if name == "__setitem__":
        has_indices = any(each.argument == 1 and not _is_integer(each) for each in given)
        values = [each for each in values if has_indices and each.tensor.numel() != 1]
    return _together([given[0], *values])


def _is_integer(index: Operand) -> bool:
    return index.is_scalar and index.tensor.dtype is not torch.bool


def recurrent(name: str, given: list[Operand]) -> Place:
    """The batch sizes of a packed sequence stay on the CPU."""
    data = [each for each in given if each.tensor.dtype is not torch.int64]
    for other in data[1:]:
        if other.place.index != data[0].place.index:
            role = "hidden" if other.argument == data[1].argument else "parameter"
            found = f"found input tensor at {data[0].place.device} and {role} tensor at {other.place.device}"
            return _together([data[0], other], f"Input and {role} tensors are not at the same device, {found}")
    return data[0].place


def by_position(name: str, given: list[Operand]) -> Place:
    """Lists of tensors: those at one position belong together. The caller places each result."""
    lists: dict[int | str, list[Operand]] = {}
    for operand in given:
        lists.setdefault(operand.argument, []).append(operand)
    length = len(lists[given[0].argument])
    for row in zip(*(column for column in lists.values() if len(column) == length)):
        # One tensor of scalars, on the CPU, is how these take a number for each position.
        elementwise(name, [each for each in row if length > 1 or each.argument != 3])
    return given[0].place


_NUMBERS = ("alpha", "beta", "value", "dim", "eps")
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_IN_PLACE_OPERATORS |= {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}

CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution".split()
# A GPU that runs one of these is in use, and not merely touched.
LAYERS = """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addmv addbmm baddbmm embedding
    embedding_bag batch_norm layer_norm group_norm instance_norm rms_norm scaled_dot_product_attention
    multi_head_attention_forward""".split()
LAYERS += CONVOLUTIONS

# Functions that are decided at once: the everyday ones, and those that take another way on a GPU than on the CPU.
FUNCTIONS: dict[Rule, list[str]] = {
    elementwise: "add sub mul div truediv".split(),
    strict: "cat stack meshgrid inner".split(),
    numbers_anywhere: "batch_norm instance_norm scaled_dot_product_attention".split(),
    convolution: CONVOLUTIONS,
    indexing: ["__getitem__"],
    assigning: ["__setitem__"],
    selecting: ["where"],
    recurrent: "lstm gru rnn_tanh rnn_relu".split(),
    anywhere: "copy _foreach_copy ctc_loss module_load view_as expand_as _nested_view_from_jagged".split(),
}
# Operators whose kernels differ from what their declarations say.
OPERATORS: dict[Rule, list[str]] = {
    strict: "addcdiv binary_cross_entropy block_diag mse_loss smooth_l1_loss".split(),
    _numbers_at(1): "logical_and logical_or logical_xor".split(),
    _numbers_at(2): "addcmul lerp".split(),
    elementwise: ["allclose"],
    filling: "masked_fill index_fill".split(),
    indexing: ["index"],
    assigning: "index_put _index_put_impl".split(),
    selecting: ["where"],
    numbers_anywhere: ["fill"],
    anywhere: "copy bernoulli _ctc_loss is_same_size is_set_to resize_as".split(),
}
_BY_FUNCTION, _BY_OPERATOR = (
    {name: rule for rule, names in table.items() for name in names} for table in (FUNCTIONS, OPERATORS)
)


def spellings(name: str) -> list[str]:
    """`__iadd__`, `__radd__` and `add_` follow the rule of `add`."""
    bare = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    return [name, bare, *([bare[1:]] if name.startswith(("__i", "__r")) else [])]


def has_tag(name: str, tag: Any) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(tag in overload.tags for overload in overloads)


@functools.cache
def listed_for_function(name: str) -> Rule | None:
    listed = next((_BY_FUNCTION[each] for each in spellings(name) if each in _BY_FUNCTION), None)
    return listed or (by_position if name.startswith(("_foreach_", "_fused_", "_amp_foreach")) else None)


def listed_for_operator(name: str) -> Rule | None:
    return _BY_OPERATOR.get(name.removesuffix("_"))
