"""CUDA's placement rules, in one table, with the errors that users know.

They are consulted only when a call's tensors are on more than one device.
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


def operands(args: Any, kwargs: dict[str, Any]) -> list[Operand]:
    given: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    found = ((tensor, places.seen(tensor), argument) for argument, value in given for tensor in tensors_in(value))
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
    return _together([each for each in given if each.argument not in _NUMBERS and not _is_position(name, each)])


def _is_position(name: str, operand: Operand) -> bool:
    return operand.argument == 1 and operand.is_scalar and name in ("cat", "stack", "concat", "gather", "index_select")


def elementwise(name: str, given: list[Operand]) -> Place:
    """A CPU tensor without dimensions may be an input, and never the output."""
    data = [each for each in given if not (each.argument in _NUMBERS and each.is_scalar)]
    counted = [each for each in data if each.place.index != CPU or not each.is_scalar or _writes_to(name, each)]
    return _together(counted or data)


def numbers_anywhere(name: str, given: list[Operand]) -> Place:
    """After the first, a tensor without dimensions may stand for a size or a number, from any device."""
    counted = [each for each in given if not each.is_scalar or (each is given[0] and each.place.index != CPU)]
    return _together(counted or given[:1])


def anywhere(name: str, given: list[Operand]) -> Place:
    return given[0].place


def convolution(name: str, given: list[Operand]) -> Place:
    input, weight = [*given, given[0]][:2]
    if (input.place.index == CPU) == (weight.place.index == CPU):
        return strict(name, given)
    message = f"Input type ({type_name(input.tensor)}) and weight type ({type_name(weight.tensor)}) should be the same"
    return _together([input, weight], message)


def type_name(tensor: Any) -> str:
    with torch._C.DisableTorchFunction():
        name = torch._C.TensorBase.type(tensor)
    return name if places.index_of(tensor) == CPU else name.replace("torch.", "torch.cuda.", 1)


def indexing(name: str, given: list[Operand]) -> Place:
    """Indices may be on the CPU. Only a slice takes values from another device, as that is a `copy_`."""
    indexed = given[0]
    indices = [each for each in given[1:] if each.argument in (1, "indices") and not _is_integer(each)]
    for index in indices:
        if index.place.index not in (CPU, indexed.place.index):
            message = (
                f"indices should be either on cpu or on the same device as the indexed tensor ({indexed.place.device})"
            )
            raise refusal(RuntimeError, message, indexed, index)
    values = [each for each in given if each.argument in (2, "values") and not each.is_scalar]
    return _together([indexed, *values]) if indices else indexed.place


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

LAYERS = """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addmv addbmm baddbmm embedding
    embedding_bag batch_norm layer_norm group_norm instance_norm rms_norm scaled_dot_product_attention
    multi_head_attention_forward""".split()
CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution".split()

# What is not named here follows `elementwise` if torch tags it as pointwise, and `numbers_anywhere` otherwise.
TABLE: dict[Rule, list[str]] = {
    strict: LAYERS
    + """cat concat concatenate stack hstack vstack dstack column_stack row_stack meshgrid index_select gather equal
    cross_entropy nll_loss take take_along_dim vdot cdist grid_sample""".split(),
    convolution: CONVOLUTIONS,
    elementwise: """multiply divide subtract true_divide floor_divide truediv floordiv mod and or xor lshift rshift
    greater greater_equal less less_equal not_equal clip where isclose allclose contains mse_loss l1_loss""".split(),
    numbers_anywhere: "masked_fill fill".split(),
    indexing: "__getitem__ __setitem__ index_put index".split(),
    recurrent: "lstm gru rnn_tanh rnn_relu".split(),
    anywhere: """copy _foreach_copy view_as expand_as reshape_as resize_as is_same_size is_set_to result_type
    _has_compatible_shallow_copy_type broadcast_tensors atleast_1d atleast_2d atleast_3d tensor_split pad_sequence
    ctc_loss _ctc_loss _nested_view_from_jagged module_load _functional_assert_async""".split(),
}
_RULES = {name: rule for rule, names in TABLE.items() for name in names}


def spellings(name: str) -> list[str]:
    """`__iadd__`, `__radd__` and `add_` follow the rule of `add`."""
    bare = name.strip("_") if name.startswith("__") else name.removesuffix("_")
    return [name, bare, *([bare[1:]] if name.startswith(("__i", "__r")) else [])]


def has_tag(name: str, tag: Any) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(tag in overload.tags for overload in overloads)


@functools.cache
def rule_for(name: str) -> Rule:
    names = spellings(name)
    if listed := next((_RULES[each] for each in names if each in _RULES), None):
        return listed
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach")):
        return by_position
    return elementwise if any(has_tag(each, torch.Tag.pointwise) for each in names) else numbers_anywhere
