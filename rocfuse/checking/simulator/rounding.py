"""Conversions and fused multiply-add, rounded once.

NumPy rounds twice on some of these paths. The cure is always the same: make the first rounding go
to the neighbour whose last bit is odd, which a later rounding to two or more fewer bits undoes.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from rocfuse.checking.simulator.values import NumpyType, unsigned
from rocfuse.types.datatypes import Array

BF16 = np.dtype(ml_dtypes.bfloat16)

with np.errstate(invalid="ignore"):
    _F16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def widen(value: Array) -> Array:
    """Convert f16 and bf16 to f32, and leave wider floats as they are."""
    if value.dtype == np.float16:
        # A table is faster than NumPy's conversion, which branches on zeros.
        return _F16_VALUES.take(unsigned(value), mode="wrap")
    return value.astype(np.float32) if value.itemsize == 2 else value


def to_f64(value: Array) -> Array:
    return widen(value).astype(np.float64, order="C", copy=False)


def flush_denormals(value: Array, least_normal: float = 2.0**-126) -> Array:
    return np.where(np.abs(value) < least_normal, value * 0, value)


def convert_float(value: Array, dtype: NumpyType) -> Array:
    if dtype == BF16 and value.itemsize == 8:
        nearest = value.astype(np.float32)
        value = _to_odd(nearest, value - nearest)
    return widen(value).astype(dtype, copy=False)


def integer_to_float(value: Array, dtype: NumpyType) -> Array:
    if dtype.itemsize > 2:
        return value.astype(dtype)
    if value.itemsize < 8:
        return convert_float(value.astype(np.float64), dtype)
    low = value & 0xFFFFFFFF
    halves = (value - low).astype(np.float64), low.astype(np.float64)
    return convert_float(_to_odd(*_two_sum(*halves)), dtype)


def fma_f32(a: Array, b: Array, c: Array) -> Array:
    """`a` and `b` come widened to f64, where their product is exact."""
    total = a * b
    if total.shape == c.shape:
        total += c
    else:
        total = total + c
    try:
        with np.errstate(under="raise"):
            result: Array = total.astype(np.float32)
    except FloatingPointError:
        return fma_narrow(a, b, c)
    # The second rounding errs only if the first landed half way between two f32 values.
    dropped = unsigned(total)
    dropped <<= 35
    if dropped.view(np.int64).min() == -(2**63):
        # Ties are common when the operands came from f16, but then the sum is exact.
        product = a * b
        total = product + c
        if ((dropped == 2**63) & ((total - product != c) | (total - c != product))).any():
            return fma_narrow(a, b, c)
    return result


def fma_narrow(a: Array, b: Array, c: Array) -> Array:
    """This works for any type up to f32. `a` and `b` come widened to f64."""
    return convert_float(_to_odd(*_two_sum(a * b, to_f64(c))), c.dtype)


def fma_f64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, and rationals where it could overflow or underflow."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    high, low = _two_sum(product, c)
    result: Array = high + _to_odd(*_two_sum(low, lost))
    finite = np.isfinite(a) & np.isfinite(b)
    plain = ~finite | (a == 0) | (b == 0)
    result = np.where(plain, high, np.where(np.isfinite(c), result, c))
    extreme = np.maximum.reduce([np.abs(np.frexp(x)[1]) for x in (a, b, c)]) > 400
    extreme &= ~plain & np.isfinite(c)
    result[extreme] = list(map(_rational_fma, a[extreme], b[extreme], c[extreme]))
    return result


def _rational_fma(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _split(value: Array) -> tuple[Array, Array]:
    """Split into two halves of 26 bits, whose products are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _to_odd(nearest: Array, lost: Array) -> Array:
    move = (lost != 0) & np.isfinite(nearest) & (unsigned(nearest) & 1 == 0)
    return np.where(
        move, np.nextafter(nearest, np.copysign(np.inf, lost).astype(nearest.dtype)), nearest
    )
