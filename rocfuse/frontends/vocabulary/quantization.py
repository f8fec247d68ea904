"""Linear quantisation: integers that stand for `(values - zero) * scale`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rocfuse.dialects.ops.rules import axis_in, require, require_equal
from rocfuse.dialects.ops.windows import MAX
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    reduce,
    reshape,
    saturating_cast,
    where,
)
from rocfuse.frontends.vocabulary.packed_weights import (
    blocks_of,
    require_one_for_each_block,
    spread,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, TensorOp, apply, constant, result_of
from rocfuse.types.datatypes import BYTES, FP8, Array, DType, TensorType
from rocfuse.types.extents.symbolic import possibly

_MIDDLE = 128
"""An unsigned byte less this is a signed one, which matrix units multiply fastest."""
_MOVES = ("tensor.reshape", "hip.transpose", "hip.slice", "hip.expand")
_MOST_STEPS = 8
"""How far back the makers of a tensor are looked at."""
_INVERTIBLE = 2.0**100
"""Between this and its reciprocal, the reciprocal of an f32 is a normal number."""


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    """Like the scale, it broadcasts against the values. It has their type."""

    def __post_init__(self) -> None:
        if self.zero is None:
            return
        dtype, found = self.values.dtype, self.zero.dtype
        require(found.numpy == dtype.numpy, f"needs a zero point of {dtype}, not {found}")
        if self.zero.known is not None and self.zero.size:
            object.__setattr__(self, "zero", _simplest(self.zero.known))

    def map(self, function: Callable[[Tensor], Tensor]) -> Quantized:
        """Rearrange the values. A scale or zero point that varies is given their rank to follow."""

        def follow(x: Tensor | None) -> Tensor | None:
            if x is None or x.size == 1:
                return x and reshape(x, ())
            return function(reshape(x, (1,) * (self.values.rank - x.rank) + x.shape))

        return Quantized(function(self.values), follow(self.scale), follow(self.zero))

    def varies_along(self, *axes: int) -> bool:
        ends = [axis_in(axis, self.values.rank) - self.values.rank for axis in axes]
        factors = filter(None, (self.scale, self.zero))
        return any(possibly(x.shape[end] != 1) for x in factors for end in ends if -end <= x.rank)

    def signed(self, *, is_weight: bool = False) -> Quantized:
        """The same numbers in signed bytes, where the values' maker can give those for nothing."""
        if self.values.dtype is not DType.UI8:
            return self
        if is_weight or _is_weight(self.values):
            values: Tensor | None = _shifted(self.values)
        else:
            values = _remade(self.values, _rounded_as_signed)
        if values is None:
            return self
        return Quantized(values, self.scale, _shifted(self.zero or constant(0, DType.UI8)))

    def real(self) -> Tensor:
        """The numbers in f32. `passes/rewrites/quantization.py` knows this spelling."""
        own = self if _is_weight(self.values) else self.signed()
        values = own.values
        if values.known is not None and values.dtype in BYTES | FP8 and values.rank > 1:
            values = Tensor(values.type, weights=values.known)  # or it would be folded to floats
        x = cast(values, DType.F32)
        x = x if own.zero is None else x - cast(own.zero, DType.F32)
        if own.scale is None:
            return x
        return replace(x * cast(own.scale, DType.F32), is_dequantized=True)


def per_axis(factor: Tensor, x: Tensor, axis: int, what: str) -> Tensor:
    """A scale or zero point of `x`, shaped to broadcast: one for all, or a vector along `axis`."""
    if factor.size == 1:
        return reshape(factor, ())
    extent = x.shape[axis_in(axis, x.rank)]
    complaint = f"needs one {what}, or {extent} for axis {axis} of {x.type}, not {factor.type}"
    require_equal(factor.shape, [extent], complaint)
    return along(factor, axis, x.rank)


def per_block(factor: Tensor, x: Tensor, axis: int, size: int, what: str) -> Tensor:
    """The same, or with a positive `size`, one for each block of that many along `axis`."""
    if size <= 0 or factor.size == 1:
        return per_axis(factor, x, axis, what)
    axis = axis_in(axis, x.rank)
    require_one_for_each_block(factor, blocks_of(x.shape, axis, size), f"{what}s")
    return spread(factor, axis, size, x.shape[axis])


def per_tensor(factor: Tensor, what: str) -> Tensor:
    require(factor.size == 1, f"needs one {what}, not {factor.type}")
    return reshape(factor, ())


def rounded(scaled: Tensor, zero: Tensor | None, dtype: DType, saturate: bool = True) -> Tensor:
    """Round halves to even, and add the zero point. Only an 8-bit float can fail to `saturate`."""
    if dtype.is_fp8:
        x = cast(scaled, scaled.dtype.widened)
        x = x if zero is None else x - (0 - cast(zero, x.dtype))  # adding 0 would turn -0 to +0
        return saturating_cast(x, dtype) if saturate else cast(x, dtype)
    nearest = apply("hip.round", cast(scaled, scaled.dtype.widened))
    return cast(nearest if zero is None else nearest + cast(zero, nearest.dtype), dtype)


def requantized(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Like `rounded` to within one step, as runtimes fold the scales of such ops in many ways.

    A kernel rounds and casts in fewer instructions if it adds first. Halves still go the same way
    if what it adds is even.
    """
    zero = zero or constant(0, dtype)
    if dtype not in BYTES or zero.known is None or (zero.known % 2).any():
        return rounded(scaled, zero, dtype)
    middle = _MIDDLE * dtype.is_unsigned
    nearest = apply("hip.round", _plus(scaled, cast(zero, scaled.dtype) - middle))
    return cast(_plus(nearest, nearest.like(middle)), dtype)


def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """`x` and `scale` have the type in which they are divided."""
    if x.dtype is DType.F32 and _is_invertible(scale) and _follows_dequantizing(x):
        return requantized(x * (scale.like(1) / scale), zero, dtype)
    return rounded(x / scale, zero, dtype)


def quantize_dynamically(x: Tensor) -> Quantized:
    """Spread the range of `x`, widened to hold 0, over unsigned bytes."""
    x = cast(x, DType.F32)
    least = reduce("min", x, range(x.rank), keep=False).minimum(0)
    span = reduce("max", x, range(x.rank), keep=False).maximum(0) - least
    scale = where(span.equals(0), 1, span / 255)
    zero = rounded(-least / scale, None, DType.UI8)
    return Quantized(rounded(x / scale, zero, DType.UI8), scale, zero)


def _simplest(zeros: Array) -> Tensor | None:
    first = zeros[(0,) * zeros.ndim]
    if (zeros != first).any():
        return constant(zeros)
    return constant(first) if first else None


def _plus(x: Tensor, y: Tensor) -> Tensor:
    return x if y.rank == 0 and y.known == 0 else x + y


def _shifted(x: Tensor) -> Tensor:
    return cast(x + _MIDDLE, DType.I8)  # both steps wrap


def _is_weight(x: Tensor) -> bool:
    while x.step is not None and x.step.name in _MOVES:
        x = x.operands[0]
    return x.known is not None or x.weights is not None


def _remade(x: Tensor, remake: Callable[[Tensor], Tensor | None]) -> Tensor | None:
    """Remake what `x` picks its elements from, and pick likewise. Order must be preserved."""
    steps: list[TensorOp] = []
    while (step := x.step) and len(steps) < _MOST_STEPS:
        if step.name not in _MOVES and not (step.name == "hip.pool" and step["pool_mode"] == MAX):
            break
        steps.append(step)
        x = x.operands[0]
    if (y := remake(x)) is None:
        return None
    for step in reversed(steps):
        inputs, types = [y, *step.inputs[1:]], [y.type, *step.types[1:]]
        result = TensorType(step.result.shape, y.dtype)
        y = result_of(replace(step, inputs=inputs, types=types, result_types=[result]))
    return y


def _made_by(x: Tensor, name: str) -> list[Tensor]:
    return x.operands if x.step is not None and x.step.name == name else []


def _rounded_as_signed(x: Tensor) -> Tensor | None:
    """Match what `rounded` makes."""
    if not _made_by(x, "hip.cast"):
        return None
    [total] = x.operands
    nearest, zero = _made_by(total, "hip.add") or (total, total.like(0))
    is_whole = any(not y.dtype.is_float for y in _made_by(zero, "hip.cast")) or (
        zero.known is not None and bool((np.clip(np.rint(zero.known), 0, 255) == zero.known).all())
    )
    if total.dtype is DType.F32 and is_whole and _made_by(nearest, "hip.round"):
        return cast(_plus(nearest, zero - _MIDDLE), DType.I8)
    return None


def _is_invertible(scale: Tensor) -> bool:
    sizes = None if scale.known is None else np.abs(scale.known)
    return sizes is not None and bool(((sizes > 1 / _INVERTIBLE) & (sizes < _INVERTIBLE)).all())


def _follows_dequantizing(x: Tensor) -> bool:
    """Whether `x` is a few ops away from a dequantised tensor, by their first operands."""
    for _ in range(_MOST_STEPS):
        if x.is_dequantized or not x.operands:
            break
        x = x.operands[0]
    return x.is_dequantized
