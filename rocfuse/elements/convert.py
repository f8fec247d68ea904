"""Conversion between element types."""

import numpy as np

from rocfuse.datatypes import DType
from rocfuse.elements.value import Value, select


def convert(x: Value, to: DType) -> Value:
    """Floats round once to nearest even, integers wrap, and float to integer saturates."""
    if x.dtype == to:
        return x
    if to.is_bool:
        return x.differs(0)
    if x.dtype.is_narrow_float:
        return convert(x.apply("arith.extf", to=DType.F32), to)
    if x.dtype.is_float and to.is_float:
        return x.apply("arith.extf" if to.bits > x.dtype.bits else "arith.truncf", to=to)
    if x.dtype.is_float:
        return _saturate(x, to)
    if to.is_float:
        exact = x.apply("arith.sitofp" if x.dtype.is_signed else "arith.uitofp", to=to.widened)
        return convert(exact, to)
    if to.bits == x.dtype.bits:
        return x.bitcast(to)
    if to.bits < x.dtype.bits:
        return x.apply("arith.trunci", to=to)
    return x.apply("arith.extsi" if x.dtype.is_signed else "arith.extui", to=to)


def _saturate(x: Value, to: DType) -> Value:
    limits = np.iinfo(to.numpy)
    # One past the largest integer is a power of two, so it is exact as a float.
    too_large, least = float(limits.max + 1), float(limits.min)
    safe = select((x > least) & (x < too_large), x, 0.0)
    truncated = safe.apply("arith.fptosi" if to.is_signed else "arith.fptoui", to=to)
    return select(x >= too_large, limits.max, select(x <= least, limits.min, truncated))
