"""What rules share: their form, and PyTorch's ways with types and axes.

A rule takes the type of the first result, and then the operator's arguments, less those such as
`dtype` and `device`. It returns its results, which the importer casts to their types. It raises
Error for a form that has to stay in PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocfuse.dialects.ops.rules import require_fixed
from rocfuse.frontends.vocabulary.operations import axis_of, cast, expand, saturating_cast
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, constant
from rocfuse.types.datatypes import DType

Rule = Callable[..., Tensor | Sequence[Tensor]]
Rules = Mapping[str, Rule]
"""A key may name several operators, with spaces between them."""


class Cache(Tensor):
    """An input that the graph replaces. Rules write into it with an op that can work in place."""


def typed(x: Operand, dtype: DType) -> Tensor:
    """A tensor or a number, converted as PyTorch converts it."""
    x = x if isinstance(x, Tensor) else constant(x)
    if x.dtype.is_float and not dtype.is_float and 1 < dtype.bits < 32:
        x = cast(x, DType.I64)  # and so wraps, where a direct cast would saturate
    if dtype.is_fp8 and x.dtype is not dtype:
        x = cast(x, DType.F32)
        return saturating_cast(x, dtype) if dtype is DType.F8E4M3FN else cast(x, dtype)
    return cast(x, dtype)


def filled(shape: Sequence[int], x: Operand, dtype: DType) -> Tensor:
    return expand(typed(x, dtype), shape)


def promoted(a: Operand, b: Operand) -> DType:
    """`torch.result_type`: a number or a 0-d tensor counts only if it is of a higher kind."""
    lesser, greater = sorted(map(_standing, (a, b)), key=lambda standing: standing[:2])
    first, second = lesser[2], greater[2]
    if lesser[:2] != greater[:2] or first == second:
        return second
    if first.is_float and first.bits == second.bits:
        return DType.F32
    if first.bits == second.bits:
        return DType.I16  # ui8 with i8
    return max(first, second, key=lambda dtype: dtype.bits)


def _standing(x: Operand) -> tuple[int, int, DType]:
    if isinstance(x, Tensor):
        dtype, weight = x.dtype, 2 if x.rank else 1
    else:
        dtype, weight = {bool: DType.I1, float: DType.F32}.get(type(x), DType.I64), 0
    return 2 if dtype.is_float else 0 if dtype.is_bool else 1, weight, dtype


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """An empty `dims` means all axes. A 0-d tensor has none, though PyTorch lets one be named."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(axis_of(x, dim) for dim in dims) if x.rank else []


def per_axis(values: Sequence[int], count: int) -> tuple[int, ...]:
    """One value may stand for all spatial axes."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def geometry(
    rank: int, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int], gap: Sequence[int]
) -> dict[str, Any]:
    """The attributes of a sliding window. A pool's stride defaults to its window."""
    require_fixed([*kernel, *stride, *pad, *gap], "a window")
    return {
        "kernel_shape": per_axis(kernel, rank),
        "strides": per_axis(stride or kernel, rank),
        "pads": per_axis(pad, rank) * 2,
        "dilations": per_axis(gap, rank),
    }
