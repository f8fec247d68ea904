"""Arithmetic that needs more than one instruction to be total and exact.

Unless `hardware.fast`, `divide`, `reciprocal` and `sqrt` count on a 16-bit result having 16-bit
operands. Their short sequences then round correctly, whatever the instructions' last bits.
"""

import math
from dataclasses import replace

import numpy as np

from rocfuse.elements.functions import exp, log
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.series import LEAST_NORMAL
from rocfuse.elements.value import Value, fma, select
from rocfuse.types.datatypes import DType


def _safe_divisor(a: Value, b: Value) -> Value:
    """LLVM leaves `x / 0` and `MIN / -1` undefined, so both divide by 1 instead."""
    unsafe = b.equals(0)
    if a.dtype.is_signed:
        unsafe |= b.equals(-1) & a.equals(-(1 << (a.dtype.bits - 1)))
    return select(unsafe, 1, b)


def divide(hardware: Hardware, a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        return a / _safe_divisor(a, b)
    if a.dtype == DType.F64:
        return a / b
    if hardware.fast:
        # The scale keeps the divisor and its reciprocal from being flushed.
        scale = select(abs(b) < 2.0**-100, 2.0**32, select(abs(b) > 2.0**100, 2.0**-32, b.like(1)))
        return a * scale * hardware.reciprocal(b * scale)
    if hardware.result == DType.F16:
        inverse = hardware.reciprocal(b)
        rough = a * inverse
        return _corrected(rough, fma(-rough, b, a), inverse)
    if hardware.result == DType.BF16:
        # A rough quotient rounds correctly unless it is an exact tie, which only a subnormal one
        # can be. Computing a sixteenth of it drops the wrong bits there, and none that matter.
        scale = select(abs(b) < 2.0**-64, 2.0**4, b.like(2.0**-8))
        return a * scale * hardware.reciprocal(b * (scale * 16)) * 16
    return a / b


def reciprocal(hardware: Hardware, x: Value) -> Value:
    return divide(hardware, x.like(1), x)


def sqrt(hardware: Hardware, x: Value) -> Value:
    if not hardware.result.is_narrow_float:
        return hardware.sqrt(x)
    # Unlike x * rsqrt(x), the reciprocal of rsqrt(x) is right at zero and infinity.
    if hardware.result == DType.F16 and not hardware.fast:
        inverse = hardware.rsqrt(x)
        rough = hardware.reciprocal(inverse)
        return _corrected(rough, fma(-rough, rough, x), inverse * 0.5)
    scale = select(x < LEAST_NORMAL, 2.0**12, x.like(1))
    return hardware.reciprocal(hardware.rsqrt(x * scale * scale) * scale)


def _corrected(rough: Value, residual: Value, gain: Value) -> Value:
    """A Newton step. It skips zeros and infinities, whose residual is zero or NaN."""
    return select(abs(residual) > 0, fma(residual, gain, rough), rough)


def modulo(_: Hardware, a: Value, b: Value, fmod: int) -> Value:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    # Both back ends turn a float remainder into an exact long division.
    rest = a % (b if a.dtype.is_float else _safe_divisor(a, b))
    if fmod or a.dtype.is_unsigned:
        return rest
    floored = select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return floored.with_sign_of(b) if a.dtype.is_float else floored


def sign(_: Hardware, x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def power(_: Hardware, x: Value, exponent: Value) -> Value:
    """Raise to a power. For integers, overflow wraps and `x^-n` is `1 / x^n`, truncated."""
    if x.dtype.is_float:
        return x.apply("math.powf", exponent)
    result, square = x.like(1), x
    for bit in range(x.dtype.bits):
        result = select((exponent & (1 << bit)).differs(0), result * square, result)
        square = square * square
    if x.dtype.is_unsigned:
        return result
    return select((exponent < 0) & abs(x).differs(1), 0, result)


def fixed_power(hardware: Hardware, x: Value, exponent: float) -> Value:
    """C's `pow`. Below f64, the exponent is rounded to f32 first."""
    with np.errstate(over="ignore"):
        exponent = float(x.dtype.numpy.type(exponent))
    narrow = hardware.result.is_narrow_float
    # Pools and norms pass a full f32 here for a 16-bit result, which is what `fast` allows for.
    hardware = replace(hardware, fast=narrow)
    # Every multiply adds a rounding, and a reciprocal's counts once for each factor.
    least, most = (-64, 64) if narrow else (-2, 4)
    if not least <= exponent <= most:
        return x.apply("math.powf", exponent)
    if exponent.is_integer():
        return _whole_power(reciprocal(hardware, x) if exponent < 0 else x, int(abs(exponent)))
    # To a fractional power, -0 and -inf count as positive.
    base = select(x.equals(-math.inf), math.inf, x + 0.0)
    if exponent == -0.5:
        return reciprocal(hardware, sqrt(hardware, base))
    if exponent in (0.5, 1.5, 2.5):
        return _whole_power(base, int(exponent)) * sqrt(hardware, base)
    if narrow:
        return exp(hardware, log(hardware, base) * exponent)
    return x.apply("math.powf", exponent)


def _whole_power(x: Value, exponent: int) -> Value:
    result = x if exponent else x.like(1)
    for bit in f"{exponent:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _within_width(amount: Value) -> Value:
    """A negative amount counts as a huge one."""
    return (amount & -amount.dtype.bits).equals(0)


def shift_left(_: Hardware, x: Value, amount: Value) -> Value:
    return select(_within_width(amount), x << (amount & (x.dtype.bits - 1)), 0)


def shift_right(_: Hardware, x: Value, amount: Value) -> Value:
    top = x.dtype.bits - 1
    return select(_within_width(amount), x >> (amount & top), x >> top if x.dtype.is_signed else 0)
