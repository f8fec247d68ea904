"""Pointwise ops that have one right answer: arithmetic, logic, comparison and casts."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference.ball import either_zero
from rocfuse.checking.reference.rounding import converted, is_float, widened
from rocfuse.checking.reference.rule import (
    Outcome,
    Reached,
    ReferenceNode,
    ReferenceRule,
    unspecified,
)
from rocfuse.types.datatypes import BOOLEANS, Array, DType

_ONNX_BOOL = 9
_F64_OVERFLOW = 2**1024 - 2**970


def _exact(
    function: Callable[..., Array], on_bits: Callable[..., Array] | None = None
) -> ReferenceRule:
    """For booleans the rule uses `on_bits`, which is the op in arithmetic modulo 2."""

    def compute(_: ReferenceNode, *inputs: Array) -> Array:
        return (on_bits if on_bits and inputs[0].dtype == np.bool_ else function)(*inputs)

    return ReferenceRule(compute)


def _multiply(node: ReferenceNode, a: Array, b: Array) -> Outcome:
    # An unrounded f64 product, as in a fused multiply-add, has no f64 to stand for it.
    return node.near(a * b, 1) if node.fast and node.result.dtype == DType.F64 else a * b


def _multiply_add(node: ReferenceNode, a: Array, b: Array, c: Array) -> Outcome:
    """Work in fractions, since no float holds the product of two f64 unrounded."""

    def exact(a: float, b: float, c: float) -> float:
        if not (math.isfinite(a) and math.isfinite(b)):
            return a * b + c
        if not math.isfinite(c):
            return c
        total = Fraction(a) * Fraction(b) + Fraction(c)
        if abs(total) >= _F64_OVERFLOW:
            return math.inf if total > 0 else -math.inf
        return float(total) if total else a * b + c

    is_f64 = node.result.dtype is DType.F64
    return node.near(np.vectorize(exact, [float])(a, b, c) if is_f64 else a * b + c, 0.5 + 2**-20)


def _extreme(choose: Callable[[Array, Array], Array]) -> ReferenceRule:
    def compute(node: ReferenceNode, a: Array, b: Array) -> Outcome:
        value = choose(a, b)
        if not is_float(a):
            return value
        return node.near(value, 0, either_zero(value) * (a == b) * (np.signbit(a) != np.signbit(b)))

    return ReferenceRule(compute)


def _sign(node: ReferenceNode, x: Array) -> Outcome:
    if is_float(x):
        return node.near(np.sign(x), 0, either_zero(x) * np.signbit(x))
    return x if x.dtype == np.bool_ else np.sign(x)


def truncated_quotient(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


def _divide(node: ReferenceNode, a: Array, b: Array) -> Outcome:
    if not is_float(a):
        return unspecified(truncated_quotient(a, b), b == 0)
    return node.function(a / b) if node.fast else a / b


def _sqrt(node: ReferenceNode, x: Array) -> Outcome:
    return node.function(np.sqrt(x)) if node.fast else np.sqrt(x)


def _modulo(node: ReferenceNode, a: Array, b: Array) -> Outcome:
    value = np.asarray(np.fmod(a, b) if node["fmod"] else np.mod(a, b))
    if not is_float(a):
        return unspecified(value, b == 0)
    return value if node["fmod"] else node.near(value, 0, either_zero(value))


def _modulo_wraps(node: ReferenceNode, a: Expectation, b: Expectation) -> Reached:
    if is_float(a.value):
        quotients = np.array([x / y for x in (a.low, a.high) for y in (b.low, b.high)])
        slack = np.abs(quotients) * np.finfo(np.float64).eps
        wraps = np.floor(quotients - slack).min(0) != np.floor(quotients + slack).max(0)
        wraps &= (a.low < a.high) | (b.low < b.high)
        yield from ((wraps, sign * end) for end in (b.low, b.high) for sign in (-1, 1))


def _may_be_equal(_: ReferenceNode, a: Expectation, b: Expectation) -> Reached:
    yield (a.low <= b.high) & (b.low <= a.high), True


def _shift(toward_high_bits: bool) -> ReferenceRule:
    def compute(node: ReferenceNode, x: Array, amount: Array) -> Array:
        bits = node.result.dtype.bits
        in_range = (amount >= 0) & (amount < bits)
        step = np.where(in_range, amount, bits - 1).astype(x.dtype)
        shifted = x << step if toward_high_bits else x >> step
        keeps_sign = node.result.dtype.is_signed and not toward_high_bits
        return np.where(in_range | keeps_sign, shifted, 0)

    return ReferenceRule(compute)


def _select(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition != 0, x, y)


def _cast(node: ReferenceNode, x: Array) -> Array:
    dtype = node.result.dtype
    if node["to"] == _ONNX_BOOL and dtype in BOOLEANS:
        return np.asarray(x != 0)
    return x if is_float(x) else widened(converted(x, dtype))


def _bit_cast(node: ReferenceNode, x: Array) -> Array:
    dtype = node.result.dtype
    if dtype.is_float:
        return widened(x.astype(f"i{dtype.bytes}").view(dtype.numpy))
    return x.astype(f"f{dtype.bytes}").view(dtype.numpy)


def _leaky_relu(node: ReferenceNode, x: Array) -> Outcome:
    # Alpha itself is rounded to the working precision.
    return node.near(np.where(x < 0, x * node["alpha"], x), 1.5 * (x < 0))


_ADD = _exact(np.add, np.logical_xor)

RULES = {
    "hip.add": _ADD,
    "hip.miopen.add": _ADD,
    "hip.sub": _exact(np.subtract, np.logical_xor),
    "hip.mul": ReferenceRule(_multiply),
    "rocfuse.fma": ReferenceRule(_multiply_add),
    "hip.div": ReferenceRule(_divide),
    "hip.mod": ReferenceRule(_modulo, _modulo_wraps),
    "hip.min": _extreme(np.minimum),
    "hip.max": _extreme(np.maximum),
    "hip.abs": _exact(np.abs),
    "hip.neg": _exact(np.negative, np.copy),
    "hip.sign": ReferenceRule(_sign),
    "hip.sqrt": ReferenceRule(_sqrt),
    "hip.reciprocal": ReferenceRule(lambda node, x: _divide(node, np.array(1.0), x)),
    "hip.ceil": _exact(np.ceil),
    "hip.floor": _exact(np.floor),
    "hip.round": _exact(np.rint),
    "hip.leaky_relu": ReferenceRule(_leaky_relu),
    "hip.prelu": _exact(lambda x, slope: np.where(x < 0, x * slope, x)),
    "hip.equal": ReferenceRule(lambda _, a, b: a == b, _may_be_equal),
    "hip.less": _exact(np.less),
    "rocfuse.less_equal": _exact(np.less_equal),
    "hip.isnan": _exact(np.isnan),
    "hip.and": _exact(np.logical_and),
    "hip.or": _exact(np.logical_or),
    "hip.not": _exact(np.logical_not),
    "hip.where": _exact(_select),
    "hip.cast": ReferenceRule(_cast),
    "rocfuse.bit_cast": ReferenceRule(_bit_cast),
    "rocfuse.bit_and": _exact(np.bitwise_and),
    "rocfuse.bit_or": _exact(np.bitwise_or),
    "rocfuse.bit_xor": _exact(np.bitwise_xor),
    "rocfuse.shift_left": _shift(toward_high_bits=True),
    "rocfuse.shift_right": _shift(toward_high_bits=False),
}
