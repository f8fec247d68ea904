"""Polynomials and range reduction, which the elementary functions are made from.

Every table of coefficients lists the lowest power first, and is a minimax fit: a linear program
over 700 Chebyshev nodes of the stated range, weighted to give the relative error of the function's
final result. Coefficients were rounded to f32 one at a time, with the higher ones fitted again.
"""

import math
from collections.abc import Sequence

import numpy as np

from rocfuse.elements.value import Operand, Value, fma
from rocfuse.types.datatypes import DType

LN2 = math.log(2)
LOG2_E = 1 / LN2
LEAST_NORMAL = 2.0**-126
"""The least normal f32, which is also the least normal bf16."""

LIFT = 2.0**64
"""The factor by which `lifted_exp2` keeps its result clear of the subnormals."""

# Adding this rounds to a whole number, and leaves it in the last bits with an exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127

# 2^f for |f| <= 0.501, to 2^-28.
_EXP2 = (1.0, 0.6931472, 0.24022648, 0.055503596, 0.009618506, 0.0013391024, 0.00015326796)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def split(number: float) -> tuple[float, float]:
    """Return the nearest f32 and the remainder."""
    high = float(np.float32(number))
    return high, number - high


def reduced_exp2(x: Value, high: Operand, low: Operand) -> tuple[Value, Value]:
    """`f` and `2^n`, a normal number, such that `f + n` is `x * (high + low)`.

    The product is never rounded, which would cost the power as many ulps as `n` is large.
    """
    rounded = fma(x, high, _ROUNDER).at_least(_ROUNDER - 126).at_most(_ROUNDER + 127)
    return _fraction_and_scale(x, high, low, rounded, _ROUNDER)


def lifted_exp2(x: Value, high: Operand, low: Operand) -> Value:
    """`LIFT * 2^(x * (high + low))` to about an ulp, for exponents from -189 to 0.

    NVIDIA's instruction can be off by 2.5 ulp, which leaves a longer formula too little of 4.
    """
    rounder = _ROUNDER + math.log2(LIFT)
    fraction, scale = _fraction_and_scale(x, high, low, fma(x, high, rounder), rounder)
    return polynomial(fraction, _EXP2) * scale


def _fraction_and_scale(
    x: Value, high: Operand, low: Operand, rounded: Value, rounder: float
) -> tuple[Value, Value]:
    fraction = fma(x, low, fma(x, high, rounder - rounded))
    return fraction, (rounded.bitcast(DType.I32) << 23).bitcast(DType.F32)
