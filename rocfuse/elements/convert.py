"""Conversion between element types.

The way to a float of 16 or 8 bits leads through f32. So that it still rounds only once, the first
step rounds "to odd": it truncates, and sets the last bit if that lost anything.
"""

import numpy as np

from rocfuse.elements import fp8
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import DType


def convert(x: Value, to: DType) -> Value:
    """Floats round once to nearest even, integers wrap, and float to integer saturates."""
    if x.dtype == to:
        return x
    if x.dtype.is_fp8:
        return convert(fp8.decoded(x), to)
    if to.is_fp8:
        return fp8.encoded(
            _f64_to_odd_f32(x) if x.dtype is DType.F64 else convert(x, DType.F32), to
        )
    if to.is_bool:
        return x.differs(0)
    if x.dtype.is_narrow_float:
        return convert(x.apply("arith.extf", to=DType.F32), to)
    if x.dtype == DType.F64 and to.is_narrow_float:
        return convert(_f64_to_odd_f32(x), to)
    if x.dtype.is_float and to.is_float:
        return x.apply("arith.extf" if to.bits > x.dtype.bits else "arith.truncf", to=to)
    if x.dtype.is_float:
        return _saturate(x, to)
    if to.is_float:
        # An integer that f32 would round is beyond f16 in any case, but not beyond bf16.
        if to == DType.BF16 and x.dtype.bits > 24:
            x = _integer_to_odd(x)
        wide = x.apply("arith.sitofp" if x.dtype.is_signed else "arith.uitofp", to=to.widened)
        return convert(wide, to)
    if to.bits == x.dtype.bits:
        return x.bitcast(to)
    if to.bits < x.dtype.bits:
        return x.apply("arith.trunci", to=to)
    return x.apply("arith.extsi" if x.dtype.is_signed else "arith.extui", to=to)


def _f64_to_odd_f32(x: Value) -> Value:
    nearest = x.apply("arith.truncf", to=DType.F32)
    rounded, exact = abs(nearest.apply("arith.extf", to=DType.F64)), abs(x)
    bits = nearest.bitcast(DType.I32)
    truncated = select(rounded > exact, bits - 1, bits)
    return select(rounded.differs(exact), truncated | 1, bits).bitcast(DType.F32)


def _integer_to_odd(x: Value) -> Value:
    """Round a large `x` to odd at 11 to 24 bits, which f32 holds and bf16 can round again."""
    dropped = x.like(0)
    for kept_whole in range(24, x.dtype.bits, 14):
        large = (abs(x) >> kept_whole).differs(0)
        dropped = select(large, (1 << (kept_whole - 10)) - 1, dropped)
    return (x | ((x & dropped) + dropped)) & ~dropped


def _saturate(x: Value, to: DType) -> Value:
    limits = np.iinfo(to.numpy)
    # One past the largest integer is a power of two, so it is exact as a float.
    too_large, least = float(limits.max + 1), float(limits.min)
    safe = select((x > least) & (x < too_large), x, 0.0)
    truncated = safe.apply("arith.fptosi" if to.is_signed else "arith.fptoui", to=to)
    return select(x >= too_large, limits.max, select(x <= least, limits.min, truncated))
