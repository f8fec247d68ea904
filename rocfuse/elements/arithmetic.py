"""Arithmetic that needs more than one instruction to be total and exact."""

from rocfuse.elements.hardware import Hardware
from rocfuse.elements.value import Value, select


def _safe_divisor(a: Value, b: Value) -> Value:
    """LLVM leaves `x / 0` and `MIN / -1` undefined, so both divide by 1 instead."""
    unsafe = b.equals(0)
    if a.dtype.is_signed:
        unsafe |= b.equals(-1) & a.equals(-(1 << (a.dtype.bits - 1)))
    return select(unsafe, 1, b)


def divide(_: Hardware, a: Value, b: Value) -> Value:
    return a / b if a.dtype.is_float else a / _safe_divisor(a, b)


def modulo(_: Hardware, a: Value, b: Value, fmod: int) -> Value:
    rest = a % (b if a.dtype.is_float else _safe_divisor(a, b))
    if fmod or a.dtype.is_unsigned:
        return rest
    return select(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def sign(_: Hardware, x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def sqrt(_: Hardware, x: Value) -> Value:
    return x.apply("math.sqrt")


def reciprocal(_: Hardware, x: Value) -> Value:
    return 1 / x


def power(_: Hardware, x: Value, exponent: Value) -> Value:
    return x.apply("math.powf", exponent)


def fixed_power(_: Hardware, x: Value, exponent: float) -> Value:
    return x.apply("math.powf", exponent)


def shift_left(_: Hardware, x: Value, amount: Value) -> Value:
    return x << amount


def shift_right(_: Hardware, x: Value, amount: Value) -> Value:
    return x >> amount
