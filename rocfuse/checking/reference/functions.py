"""Pointwise functions, which a kernel only approximates. See docs/reference/numerics.md."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference.rounding import converted, is_float, ulp, widened
from rocfuse.checking.reference.rule import (
    Outcome,
    Reached,
    ReferenceNode,
    ReferenceRule,
    unspecified,
)
from rocfuse.types.datatypes import Array, DType

# Where each has its minimum.
_SILU_TURN = -1.2784645427610738
_GELU_TURN = {"none": -0.7517915246935645, "tanh": -0.7524614220710163}


def _function(
    exact: Callable[[Array], Array], reaches: Callable[..., Reached] | None = None
) -> ReferenceRule:
    return ReferenceRule(lambda node, x: node.function(exact(x)), reaches)


def _each(scalar: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(scalar, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _spans(x: Expectation, point: float) -> Array:
    return np.asarray((x.low <= point) & (point <= x.high))


def _spans_periodic(x: Expectation, point: float, period: float) -> Array:
    first, last = (x.low - point) / period, (x.high - point) / period
    slack = 4 * np.finfo(np.float64).eps * np.abs(last)
    return np.asarray((x.low < x.high) & ~(np.ceil(first - slack) > last + slack))


def _crests(first: float) -> Callable[[ReferenceNode, Expectation], Reached]:
    return lambda _, x: [
        (_spans_periodic(x, first, 2 * math.pi), 1.0),
        (_spans_periodic(x, first + math.pi, 2 * math.pi), -1.0),
    ]


def _tangent_poles(_: ReferenceNode, x: Expectation) -> Reached:
    return [(_spans_periodic(x, math.pi / 2, math.pi), np.nan)]


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _gated(x: Array, gate: Array) -> Array:
    """`x * gate`, or its limit where `x` is infinite and the gate has closed."""
    return np.asarray(np.where(gate == 0, np.sign(x), x) * gate)


def _exact_swish(x: Array, alpha: Array | float) -> Array:
    # In two halves, since the gate alone is subnormal before the product is.
    half = np.exp(np.minimum(alpha * x, 0) / 2)
    return np.asarray(_gated(x, half) * half / (1 + np.exp(-np.abs(alpha * x))))


def _tail_ulps(node: ReferenceNode) -> int:
    """Far down a negative tail, the rounding of an f64 argument is magnified."""
    return 8192 if node.precision == DType.F64 else 1


def _swish(node: ReferenceNode, x: Array) -> Outcome:
    return node.function(_exact_swish(x, node["alpha"]), _tail_ulps(node))


def _swiglu(node: ReferenceNode, gate: Array, up: Array) -> Outcome:
    silu = _exact_swish(gate, 1.0)
    tiny = np.finfo(node.precision.numpy).smallest_normal
    # Both the sigmoid and the silu are rounded, perhaps to subnormals, before `up` scales them.
    rounding = 8 * ulp(silu, node.precision) + np.abs(gate) * ulp(np.array(0.0), node.precision)
    product = node.function(silu * up, 1, np.nan_to_num(rounding, posinf=0) * np.abs(up))
    # Whether a silu that underflows makes NaN of an infinity depends on its last bits.
    in_doubt = np.isinf(up) & (np.abs(silu) < 256 * tiny)
    return replace(product, error=np.where(in_doubt, np.inf, product.error))


def _swish_turn(x: Expectation, alpha: float, factor: Array | float = 1.0) -> Reached:
    if alpha:
        turn = _SILU_TURN / alpha
        yield _spans(x, turn), turn * sigmoid(np.array(_SILU_TURN)) * factor


def _swiglu_turn(_: ReferenceNode, gate: Expectation, up: Expectation) -> Reached:
    yield from _swish_turn(gate, 1.0, up.low)
    yield from _swish_turn(gate, 1.0, up.high)


def _exact_gelu(x: Array, approximate: str) -> Array:
    # Both forms are arranged so that nothing cancels in the negative tail.
    if approximate == "tanh":
        rate = 2 * math.sqrt(2 / math.pi) * (1 + 0.044715 * x * x)
        return _exact_swish(x, rate)
    return _gated(x, _each(math.erfc, -x / math.sqrt(2)) / 2)


def _gelu(kind: Callable[[ReferenceNode], str]) -> ReferenceRule:
    def compute(node: ReferenceNode, x: Array, bias: Array | None = None) -> Outcome:
        total = x if bias is None else widened(converted(x + bias, node.precision))
        return node.function(_exact_gelu(total, kind(node)), _tail_ulps(node))

    def reaches(node: ReferenceNode, x: Expectation, bias: Expectation | None = None) -> Reached:
        if bias is not None:
            x = Expectation(x.value, x.low + bias.low, x.high + bias.high)
        turn = _GELU_TURN[kind(node)]
        yield _spans(x, turn), _exact_gelu(np.array(turn), kind(node))

    return ReferenceRule(compute, reaches)


def _fixed_power(node: ReferenceNode, x: Array) -> Outcome:
    exponent = widened(converted(np.array(node["exponent"]), node.precision))
    return node.function(_float_power(x, exponent))


def _float_power(x: Array, exponent: Array) -> Array:
    # Given a lone exponent of 0.5, NumPy takes a square root, which differs at -inf.
    return np.asarray(np.float_power(x, exponent))


def _power(node: ReferenceNode, x: Array, exponent: Array) -> Outcome:
    if is_float(x):
        return node.function(_float_power(x, exponent))
    is_negative = exponent < 0
    value = np.power(x, np.where(is_negative, exponent & 1, exponent))
    is_fraction = is_negative & (np.abs(x) != 1)
    return unspecified(np.where(is_fraction, 0, value), is_negative & (x == 0))


def _whole_exponents(_: ReferenceNode, x: Expectation, exponent: Expectation) -> Reached:
    """A negative number has a power, of either sign, only at whole exponents."""
    if is_float(x.value):
        doubtful = (x.low < 0) & (exponent.low < exponent.high)
        yield from ((doubtful, value) for value in (np.nan, 0.0))


RULES = {
    "hip.exp": _function(np.exp),
    "hip.log": _function(np.log),
    "hip.sin": _function(np.sin, _crests(math.pi / 2)),
    "hip.cos": _function(np.cos, _crests(0.0)),
    "hip.atan": _function(np.arctan),
    "hip.tanh": _function(np.tanh),
    "hip.erf": _function(lambda x: _each(math.erf, x)),
    "hip.sigmoid": _function(sigmoid),
    "hip.softplus": _function(lambda x: np.logaddexp(x, 0)),
    "hip.silu": ReferenceRule(
        lambda node, x: node.function(_exact_swish(x, 1.0), 8 * (node.precision == DType.F64)),
        lambda _, x: _swish_turn(x, 1.0),
    ),
    "hip.swish": ReferenceRule(_swish, lambda node, x: _swish_turn(x, node["alpha"])),
    "hip.swiglu": ReferenceRule(_swiglu, _swiglu_turn),
    "hip.gelu": _gelu(lambda node: node["approximate"]),
    "hip.bias_gelu": _gelu(lambda _: "none"),
    "hip.fast_gelu": _gelu(lambda _: "tanh"),
    "hip.pow": ReferenceRule(_fixed_power),
    "rocfuse.pow": ReferenceRule(_power, _whole_exponents),
    "rocfuse.expm1": _function(np.expm1),
    "rocfuse.log2": _function(np.log2),
    "rocfuse.log10": _function(np.log10),
    "rocfuse.log1p": _function(np.log1p),
    "rocfuse.tan": _function(np.tan, _tangent_poles),
    "rocfuse.asin": _function(np.arcsin),
    "rocfuse.acos": _function(np.arccos),
    "rocfuse.sinh": _function(np.sinh),
    "rocfuse.cosh": _function(np.cosh),
    "rocfuse.asinh": _function(np.arcsinh),
    "rocfuse.acosh": _function(np.arccosh),
    "rocfuse.atanh": _function(np.arctanh),
}
