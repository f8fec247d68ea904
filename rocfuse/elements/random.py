"""Random numbers as a function of a key and a counter, so that no thread has any state.

The bits are those of Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
The distributions use only correctly rounded operations, and never a product that could be
contracted with a sum. That makes their bits the same on every target and under either numerics.
"""

import math

import numpy as np

from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.series import LN2, polynomial
from rocfuse.elements.value import Value, aligned, fma
from rocfuse.types.datatypes import DType

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

_SERIES_TERMS = {DType.F32: 7, DType.F64: 11}
"""Enough of the Taylor series below for the rest to be lost in rounding."""

Bits = tuple[Value, Value]
"""Two ui64."""


def philox(key: Value, stream: Value, counter: Value) -> Bits:
    """The 128 bits for three 64-bit integers. `stream` is the high half of Philox's counter."""
    counter, stream = aligned(counter, stream)
    (a, b), (c, d), keys = _halves(counter), _halves(stream), _halves(key)
    for _ in range(_ROUNDS):
        low_a, high_a = _halves(convert(a, DType.UI64) * _MULTIPLIERS[0])
        low_c, high_c = _halves(convert(c, DType.UI64) * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return _joined(a, b), _joined(c, d)


def _halves(x: Value) -> tuple[Value, Value]:
    bits = x.bitcast(DType.UI64)
    return convert(bits, DType.UI32), convert(bits >> 32, DType.UI32)


def _joined(low: Value, high: Value) -> Value:
    return convert(high, DType.UI64) << 32 | convert(low, DType.UI64)


def uniform(hardware: Hardware, bits: Bits) -> Value:
    """A multiple of 2^-24, or of 2^-53 for f64, from 0 up to but not including 1."""
    dtype = hardware.result.widened
    digits = _fraction_bits(dtype) + 1
    return convert(bits[0] >> 64 - digits, dtype) * 2.0**-digits


def normal(hardware: Hardware, bits: Bits) -> Value:
    """Box and Muller's transform. Half a turn gives the sine every value that it has."""
    dtype = hardware.result.widened
    radius = hardware.sqrt(_log(_above_zero(bits[0], dtype)) * -2)
    half_turns = convert(bits[1].bitcast(DType.I64), dtype) * 2.0**-64
    powers = range(1, 2 * _SERIES_TERMS[dtype], 2)
    series = [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in powers]
    return radius * (half_turns * polynomial(half_turns * half_turns, series))


def gumbel(hardware: Hardware, bits: Bits) -> Value:
    """-log(-log(1 - u)). Its upper tail, which decides rare classes, comes from the smallest u."""
    u = _above_zero(bits[0], hardware.result.widened)
    rest = 1 - u
    lost = (1 - rest) - u
    return -_log(-(_log(rest) + lost / rest))


def _fraction_bits(dtype: DType) -> int:
    return int(np.finfo(dtype.numpy).nmant)


def _above_zero(bits: Value, dtype: DType) -> Value:
    """A uniform number that is neither 0 nor 1, and keeps all its digits however small it is."""
    below_one = 1 - 2.0 ** -(_fraction_bits(dtype) + 1)
    return (convert(bits >> 1 | 1, dtype) * 2.0**-63).at_most(below_one)


def _log(x: Value) -> Value:
    """For a positive normal number. Its mantissa m is brought near 1, where log(m) is an atanh."""
    integer = DType.I64 if x.dtype is DType.F64 else DType.I32
    bits, shift = x.bitcast(integer), _fraction_bits(x.dtype)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(integer)) >> shift
    mantissa = (bits - (exponent << shift)).bitcast(x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    series = [2 / n for n in range(1, 2 * _SERIES_TERMS[x.dtype], 2)]
    return fma(convert(exponent, x.dtype), LN2, s * polynomial(s * s, series))
