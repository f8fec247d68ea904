"""NumPy rules that give the bits a kernel would, for folding constants and packing weights."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rocfuse.types.datatypes import Array, DType, Shape


def divide(a: Array, b: Array) -> Any:
    """A quotient of integers is rounded towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _minimum(a: Array, b: Array) -> Array:
    # NumPy may return either of two zeros; kernels order -0 below +0.
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _maximum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


# Stored Programs name these rules in their packing steps. Each takes widened arrays.
UNARY: Mapping[str, Callable[..., Any]] = {
    "neg": np.negative,
    "sqrt": np.sqrt,
    "reciprocal": np.reciprocal,
    "round": np.rint,
}
BINARY: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "min": _minimum,
    "max": _maximum,
}
ARITHMETIC = {**UNARY, **BINARY}
WRAPPING = ("neg", "add", "sub", "mul")
"""These are packing steps on integers too."""


def bounds(dtype: DType) -> tuple[float, float]:
    """Return the least and the greatest value of a type."""
    if dtype.is_float:
        return -np.inf, np.inf
    if dtype.is_sub_byte:
        least = -dtype.is_signed << dtype.bits - 1
        return least, least + (1 << dtype.bits) - 1
    return (0, 1) if dtype.is_bool else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def widened(x: Array) -> Array:
    dtype = DType.of(x.dtype)
    return x.astype((dtype.byte if dtype.is_sub_byte else dtype.widened).numpy, copy=False)


def unpacked(x: Array, bits: int, shape: Shape) -> Array:
    """The integers in bytes, lowest bits first. They are signed if the bytes are."""
    raised = x.reshape(-1, 1) << np.arange(8 - bits, -1, -bits, dtype=x.dtype)
    return np.asarray(raised >> 8 - bits).reshape(-1)[: math.prod(shape)].reshape(shape)


def convert(x: Array, to: DType) -> Array:
    """Floats round once, integers wrap, and float to integer saturates, NaN giving 0."""
    if x.dtype == to.numpy:
        return x
    if to.is_sub_byte:
        return convert(convert(x, DType.I32), DType.I8).astype(to.numpy)
    x = widened(x)
    with np.errstate(all="ignore"):
        if to.is_float and to.bits < 32 and x.dtype != np.float32:
            x = _rounded_to_odd(x if x.dtype.kind == "f" else x.astype(np.longdouble))
        if to.is_float or to.is_bool or x.dtype.kind != "f":
            return x.astype(to.numpy, copy=False)
        limits = np.iinfo(to.numpy)
        high, low = x >= float(limits.max + 1), x <= float(limits.min)
        result = np.where(high | low | np.isnan(x), 0, x).astype(to.numpy)
    result[high], result[low] = limits.max, limits.min
    return result


def _rounded_to_odd(x: Array) -> Array:
    """Round to f32 so that rounding again, to fewer bits, gives what rounding once would."""
    near = x.astype(np.float32)
    towards_zero = near.view(np.uint32) - (np.abs(near) > np.abs(x))
    return np.asarray(towards_zero | (near != x), np.uint32).view(np.float32)


def window(x: Array, slices: Iterable[slice]) -> Array:
    index: Any = (*slices, ...)  # without the ellipsis, rank 0 would give a scalar
    return np.asarray(x[index])


def strided(x: Array, starts: Iterable[int], steps: Iterable[int], sizes: Shape) -> Array:
    # An end of -1 would mean the last element, so the sizes are applied separately.
    endless = window(x, (slice(start, None, step) for start, step in zip(starts, steps)))
    return window(endless, map(slice, sizes))


def compact(x: Array) -> Array:
    """Cut each broadcast axis down to the one element that is really stored."""
    return window(x, (slice(None) if stride else slice(1) for stride in x.strides))
