"""Elementary functions, without branches. docs/reference/numerics.md states their bounds.

Each has a formula for f32 and a shorter one for 16-bit results; f64 is left to the device library.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.series import LEAST_NORMAL, LN2, LOG2_E, polynomial, reduced_exp2, split
from rocfuse.elements.value import Value, fma, select
from rocfuse.types.datatypes import DType

# series.py says how these were fitted.
# fmt: off
# (log(1 + d) - d) / d^2 for |d| <= 1/3.
_LOG = (-0.5, 0.33333215, -0.24999806, 0.20010427, -0.16680196, 0.14005734, -0.121874794,
        0.13984594, -0.1288004)
# (tanh(a) - a) / a^3 in powers of a^2, for a <= 1.
_TANH = (-0.33333296, 0.13332346, -0.053879846, 0.021486675, -0.00794601, 0.0023012224,
         -0.00035839473)
# (erf(a) - a) / a in powers of a^2, for a <= 1.
_ERF = (0.12837912, -0.3761232, 0.112801135, -0.026709218, 0.004914915, -0.0005619956)
# log2(erfc(a)) for 1 <= a <= 4. It keeps falling after that, as the next does, so a needs no clamp.
_LOG2_ERFC = (-0.0038546121, -1.6121224, -0.94422865, -0.12787168, 0.021320216, -0.0016597004)
# log2(erfc(a)) / a for a <= 4.
_LOG2_ERFC_NARROW = (-1.6279082, -0.9183754, -0.14894305, 0.029805623, -0.002999122)
# fmt: on

_NEAR = 2.0**-7
"""Within this distance of a function's zero, a short Taylor series is enough for 16 bits."""

_TWO_THIRDS_BITS = 0x3F2AAAAB
_LOG10_E = math.log10(math.e)


def exp(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return x.apply("math.exp")
    if hardware.result == DType.F16:
        return hardware.exp2(x * LOG2_E)
    if hardware.result == DType.BF16:
        # A multiply gives the subnormals that the instruction would flush.
        root = hardware.exp2(x * (LOG2_E / 2))
        return root * root
    fraction, scale = reduced_exp2(x, *split(LOG2_E))
    return hardware.exp2(fraction) * scale


def log(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return x.apply("math.log")
    return _logarithm(hardware, x, 1.0, lambda n, rest: fma(n, LN2, rest))


def log2(hardware: Hardware, x: Value) -> Value:
    """It is exact at the powers of two."""
    if x.dtype == DType.F64:
        return x.apply("math.log2")
    return _logarithm(hardware, x, LOG2_E, lambda n, rest: fma(rest, LOG2_E, n))


def log10(hardware: Hardware, x: Value) -> Value:
    """It is exact at the powers of ten, for which log10(2) needs more bits than one f32 has."""
    if x.dtype == DType.F64:
        return x.apply("math.log10")
    high, low = split(math.log10(2))
    return _logarithm(
        hardware, x, _LOG10_E, lambda n, rest: fma(n, high, fma(n, low, rest * _LOG10_E))
    )


def _logarithm(
    hardware: Hardware, x: Value, of_e: float, combine: Callable[[Value, Value], Value]
) -> Value:
    """`of_e` is the logarithm of e, and `combine(n, rest)` that of `2^n * exp(rest)`."""
    tiny = x < LEAST_NORMAL
    normal = select(tiny, x * 2.0**24, x)
    rough = hardware.log2(normal)
    if hardware.result.is_narrow_float:
        # Near 1, NVIDIA bounds only the absolute error of its instruction.
        far = fma(rough, LN2 * of_e, select(tiny, x.like(-24 * LN2 * of_e), 0.0))
        d = x - 1
        near = fma(d * -0.5, d, d)
        return select(abs(d) < _NEAR, near if of_e == 1 else near * of_e, far)
    # normal = (1 + d) * 2^n, with 1 + d between 2/3 and 4/3.
    bits = normal.bitcast(DType.I32)
    exponent_bits = (bits - _TWO_THIRDS_BITS) & -(2**23)
    d = (bits - exponent_bits).bitcast(DType.F32) - 1
    n = fma(convert(exponent_bits, DType.F32), 2.0**-23, select(tiny, x.like(-24), 0.0))
    result = combine(n, fma(polynomial(d, _LOG) * d, d, d))
    # The instruction is right wherever the answer is not finite.
    return select(abs(rough) < math.inf, result, rough)


def tanh(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return x.apply("math.tanh")
    a = abs(x)
    if hardware.result.is_narrow_float:
        return select(a < _NEAR, x, _tanh_away_from_zero(hardware, x))
    square = a * a
    near = fma(polynomial(square, _TANH) * square, a, a)
    return select(a < 1, near, _tanh_away_from_zero(hardware, a)).with_sign_of(x)


def _tanh_away_from_zero(hardware: Hardware, x: Value) -> Value:
    return fma(hardware.reciprocal(hardware.exp2(x * (2 * LOG2_E)) + 1), -2, 1)


def erf(hardware: Hardware, x: Value) -> Value:
    if x.dtype == DType.F64:
        return x.apply("math.erf")
    a = abs(x)
    if hardware.result.is_narrow_float:
        far = 1 - hardware.exp2(polynomial(a, _LOG2_ERFC_NARROW) * a)
        # Were the sign put on last, LLVM would do it in 16 bits, at six instructions for NVIDIA.
        return select(a < _NEAR, x * (2 / math.sqrt(math.pi)), far.with_sign_of(x))
    far = 1 - hardware.exp2(polynomial(a, _LOG2_ERFC))
    return select(a < 1, fma(polynomial(a * a, _ERF), a, a), far).with_sign_of(x)


def softmax_weight(result: DType) -> Callable[[Hardware, Value, Value], Value]:
    """`exp(x - peak)` for `x <= peak`, as exact as a softmax of type `result` needs it.

    An `x` of -inf weighs nothing, even if the peak so far is -inf too.
    """

    def weight(hardware: Hardware, x: Value, peak: Value) -> Value:
        # Scaling x and the peak apart would save an instruction, but overflow on a mask of -3e38.
        finite_peak = peak.maximum(float(np.finfo(peak.dtype.numpy).min))
        return exp(replace(hardware, result=result), x - finite_peak)

    return weight
