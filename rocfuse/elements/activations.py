"""Activation functions, without branches. docs/reference/numerics.md states their bounds.

Silu and GELU are `x * gate(x)`, with `gate(x) = 1 - gate(-x)`. Most formulas here use that to
compute `relu(x) - |x| * gate(-|x|)`, in which nothing cancels or overflows. At -inf they give -0.
"""

import math
import sys

from rocfuse.elements.convert import convert
from rocfuse.elements.functions import exp
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.series import LIFT, LOG2_E, lifted_exp2, polynomial, split
from rocfuse.elements.value import Operand, Value, fma, select
from rocfuse.types.datatypes import DType

# series.py says how these were fitted. Q(a) is the normal distribution's upper tail.
# fmt: off
# (log(1 + e) - e) / e^2 for 0 <= e <= 1.
_LOG1P = (-0.4999993, 0.33330464, -0.24958019, 0.19692102, -0.1534488, 0.10661128, -0.05745723,
          0.020086242, -0.0032904686)
# log(1 + e) / e for 0 <= e <= 1.
_LOG1P_NARROW = (1.0, -0.49777448, 0.3092247, -0.16136298, 0.043106243)
# log2(Q(a)) for a <= 6.
_LOG2_TAIL_F16 = (-1.0, -1.1499455, -0.46286634, -0.049034867, 0.0060427017, -0.00034122393)
# log2(Q(a)) / 2 for a <= 14.
_LOG2_TAIL_BF16 = (-0.5, -0.57278305, -0.23524709, -0.022696454, 0.002828427, -0.00022009587,
                   9.502546e-06, -1.7265529e-07)
# (exp(-a^2 / 2) / Q(a) - 2) / a in powers of 1 / (a + 3.75), for a <= 14.5.
_TAIL_SLOPE = (2.506875, -2.0225089, -4.128329, -27.673841, 230.78967, -1815.9691, 9279.445,
               -21891.846, 19190.947)
# fmt: on

_VANISHED = 128.0
"""`exp(-_VANISHED)` rounds to zero, even times the `x` of a swish."""

# The tanh GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x^2)).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def sigmoid(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        decay = exp(hardware, -abs(x))
        return select(x < 0, decay, 1.0) / (1 + decay)
    if hardware.result.is_narrow_float:
        return _logistic_narrow(hardware, x, -LOG2_E)
    a = abs(x).minimum(_VANISHED)
    tail = _lifted_logistic(hardware, lifted_exp2(a, *split(-LOG2_E))) * (1 / LIFT)
    return select(x < 0, tail, 1 - tail)


def silu(hardware: Hardware, x: Value) -> Value:
    return swish(hardware, x, 1.0)


def swish(hardware: Hardware, x: Value, alpha: float) -> Value:
    if alpha < 0:
        return -swish(hardware, -x, -alpha)
    if x.dtype == DType.F64 or not 2**-6 <= alpha <= 2**64:
        # With so extreme an alpha, f32 lacks the range for the gate or for its argument.
        wide = convert(x, DType.F64)
        return convert(_times_sigmoid_f64(hardware, wide, wide * alpha), hardware.result)
    limit, rate = _VANISHED / alpha, -alpha * LOG2_E
    if hardware.result.is_narrow_float:
        return x.at_least(-limit) * _logistic_narrow(hardware, x, rate)
    a = abs(x).at_most(limit)
    return _gated(x, a, _lifted_logistic(hardware, lifted_exp2(a, *split(rate))))


def softplus(hardware: Hardware, x: Value) -> Value:
    relu = x.maximum(0)
    if x.dtype == DType.F64:
        return relu + exp(hardware, -abs(x)).apply("math.log1p")
    if hardware.result.is_narrow_float:
        decay = exp(hardware, -abs(x))
        return fma(polynomial(decay, _LOG1P_NARROW), decay, relu)
    decay = lifted_exp2(abs(x).at_most(_VANISHED), *split(-LOG2_E)) * (1 / LIFT)
    return relu + fma(polynomial(decay, _LOG1P) * decay, decay, decay)


def gelu(hardware: Hardware, x: Value, approximate: str) -> Value:
    return _tanh_gelu(hardware, x) if approximate == "tanh" else _erf_gelu(hardware, x)


def _erf_gelu(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return x.at_least(-40) * 0.5 * (x * -math.sqrt(0.5)).apply("math.erfc")
    if hardware.result == DType.F16:
        a = abs(x).at_most(6)
        return fma(-a, hardware.exp2(polynomial(a, _LOG2_TAIL_F16)), x.maximum(-0.0))
    if hardware.result == DType.BF16:
        a = abs(x).at_most(14)
        root = hardware.exp2(polynomial(a, _LOG2_TAIL_BF16))
        return fma(-a * root, root, x.maximum(-0.0))
    a = abs(x).at_most(14.5)
    bell = lifted_exp2(a, *_product(a, -LOG2_E / 2))
    divisor = fma(polynomial(hardware.reciprocal(a + 3.75), _TAIL_SLOPE), a, 2)
    inverse = hardware.reciprocal(divisor)
    rough = bell * inverse
    return _gated(x, a, fma(fma(-rough, divisor, bell), inverse, rough))


def _tanh_gelu(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return _times_sigmoid_f64(hardware, x, x * fma(x * x, _CUBIC, _LINEAR))
    linear, cubic, limit = -_LINEAR * LOG2_E, -_CUBIC * LOG2_E, 11.5
    if hardware.result.is_narrow_float:
        return x.at_least(-limit) * _logistic_narrow(hardware, x, fma(x * x, cubic, linear))
    # The exponent reaches -180, so the rate needs more bits than one f32 has.
    a = abs(x).at_most(limit)
    slope, slope_low = _product(a, cubic)
    linear_high = round(linear * 2**19) / 2**19  # so that subtracting the rate from it is exact
    rate = fma(slope, a, linear_high)
    rate_low = fma(slope, a, linear_high - rate) + fma(slope_low, a, linear - linear_high)
    return _gated(x, a, _lifted_logistic(hardware, lifted_exp2(a, rate, rate_low)))


def _product(x: Value, number: float) -> tuple[Value, Value]:
    """Return the rounded `x * number` and its rounding error."""
    high, low = split(number)
    rounded = x * high
    return rounded, fma(x, low, fma(x, high, -rounded))


def _gated(x: Value, a: Value, lifted_tail: Value) -> Value:
    """`a` is `|x|`, clamped where the tail has vanished. A NaN comes through the relu."""
    return fma(a * lifted_tail, -1 / LIFT, x.maximum(-0.0))


def _lifted_logistic(hardware: Hardware, lifted: Value) -> Value:
    """Compute `LIFT * e / (1 + e)` from `LIFT * e`, for `e <= 1`."""
    e = lifted * (1 / LIFT)
    inverse = hardware.reciprocal(1 + e)
    rough = lifted * inverse
    # This residual also holds what the sum 1 + e lost.
    return fma(fma(-rough, e, lifted - rough), inverse, rough)


def _logistic_narrow(hardware: Hardware, x: Value, rate: Operand) -> Value:
    """Compute `1 / (1 + 2^(x * rate))`."""
    if hardware.result == DType.F16:
        return hardware.reciprocal(1 + hardware.exp2(x * rate))
    # Scaled by 2^24, so that the reciprocal is still normal where the result is not.
    return hardware.reciprocal(2.0**-24 + hardware.exp2(fma(x, rate, -24))) * 2.0**-24


def _times_sigmoid_f64(hardware: Hardware, x: Value, argument: Value) -> Value:
    # The sigmoid alone is subnormal before the product is.
    root = exp(hardware, abs(argument) * -0.5)
    finite = x.at_least(-sys.float_info.max).at_most(sys.float_info.max)
    return select(argument < 0, finite * root * root, x) / fma(root, root, 1)
