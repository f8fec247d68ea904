"""Arithmetic, comparisons and logic, with PyTorch's promotion of types."""

import math
import operator
from collections.abc import Callable
from typing import Any

from rocfuse.dialects.ops.rules import require_fixed
from rocfuse.frontends.aten.rules.operands import Rule, Rules, promoted, typed
from rocfuse.frontends.vocabulary.operations import expand, where, widened
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, apply
from rocfuse.types.datatypes import DType, TensorType
from rocfuse.types.extents.symbolic import Symbolic, possibly

Binary = Callable[[Tensor, Tensor], Tensor]


def _operands(out: TensorType, *given: Operand) -> list[Tensor]:
    """Convert to the result's type, or like PyTorch to f32 if a scalar would not fit 16 bits."""

    def survives(x: Operand) -> bool:
        if isinstance(x, Tensor):
            return bool(x.rank) or x.dtype == out.dtype
        narrowed = typed(x, out.dtype).known
        return narrowed is not None and float(narrowed) == x

    if not out.dtype.is_narrow_float or all(map(survives, given)):
        return [typed(x, out.dtype) for x in given]
    rounded = (typed(x, out.dtype) if isinstance(x, Tensor) and x.rank else x for x in given)
    return [typed(x, DType.F32) for x in rounded]


def _sum(function: Binary) -> Rule:
    def rule(out: TensorType, a: Operand, b: Operand, alpha: float) -> Tensor:
        x, y = _operands(out, a, b)
        if possibly(alpha != 1):
            x, y = widened(x), widened(y) * alpha
        return function(x, y)

    return rule


_subtract = _sum(operator.sub)


def _named(name: str, **attributes: Any) -> Rule:
    return lambda out, *given: apply(name, *(typed(x, out.dtype) for x in given), **attributes)


def _truncated(x: Tensor) -> Tensor:
    return where(x < 0, apply("hip.ceil", x), apply("hip.floor", x))


def _divide(out: TensorType, a: Operand, b: Operand, rounding: str | None = None) -> Tensor:
    x, y = _operands(out, a, b)
    if rounding is None or (rounding == "trunc" and not out.dtype.is_float):
        return x / y
    if rounding == "floor":
        return _floor_divide(widened(x), widened(y))
    # Only a quotient by a scalar is not rounded to 16 bits first.
    is_scalar = not isinstance(b, Tensor) or not b.rank
    return _truncated(widened(x) / widened(y) if is_scalar else typed(x / y, out.dtype))


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Like Python, take the floor of the true quotient, which the rounded one may have passed."""
    rest, plain = apply("hip.mod", x, y, fmod=1), x / y
    whole = (x - rest) / y if x.dtype.is_float else plain
    whole = where(_opposes(rest, y), whole - 1, whole)
    if not x.dtype.is_float:
        return whole
    below = apply("hip.floor", whole)
    nearest = where(whole - below > 0.5, below + 1, below)
    return where(y.equals(0), plain, where(whole.equals(0), plain * 0, nearest))


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    return ~rest.equals(0) & ~(rest < 0).equals(divisor < 0)


def _remainder(out: TensorType, a: Operand, b: Operand) -> Tensor:
    """Unlike that of `hip.mod`, a zero keeps the dividend's sign."""
    x, y = typed(a, out.dtype), typed(b, out.dtype)
    if not out.dtype.is_float:
        return apply("hip.mod", x, y, fmod=0)
    rest = apply("hip.mod", x, y, fmod=1)
    return where(_opposes(rest, y), rest + y, rest)


def _power(out: TensorType, a: Operand, b: Operand) -> Tensor:
    x = typed(a, out.dtype)
    if isinstance(b, Tensor | Symbolic) or not out.dtype.is_float:
        return apply("rocfuse.pow", *_operands(out, a, b))
    if b == 2:
        return x * x
    if abs(b) == 0.5:  # PyTorch takes a root, which differs from a power at -inf
        return apply("hip.sqrt", x) if b > 0 else _reciprocal_root(out, x)
    return apply("hip.pow", x, exponent=float(b))


def _reciprocal_root(out: TensorType, x: Tensor) -> Tensor:
    return apply("hip.reciprocal", apply("hip.sqrt", typed(x, out.dtype.widened)))


def _rounding(function: Callable[[Tensor], Tensor]) -> Rule:
    return lambda _, x: function(x) if x.dtype.is_float else x


def _round_to_decimals(_: TensorType, x: Tensor, decimals: int) -> Tensor:
    """Take PyTorch's own steps, since their rounding errors decide the ties."""
    require_fixed([decimals], "a number of decimals")
    if not x.dtype.is_float:
        return x
    x, power = widened(x), 10.0 ** abs(decimals) if abs(decimals) < 309 else math.inf
    if decimals < 0:
        return apply("hip.round", x / power) * power
    return apply("hip.round", x * power) / power


def _multiply_add(out: TensorType, *given: Operand) -> Tensor:
    a, b, c = _operands(out, *given)
    return apply("rocfuse.fma", a, b, c) if out.dtype.is_float else a * b + c


def _clamp(out: TensorType, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = typed(x, out.dtype)
    x = x if low is None else x.maximum(typed(low, out.dtype))
    return x if high is None else x.minimum(typed(high, out.dtype))


def _comparison(function: Binary) -> Rule:
    return lambda _, a, b: function(typed(a, promoted(a, b)), typed(b, promoted(a, b)))


def _differ(a: Tensor, b: Tensor) -> Tensor:
    return ~a.equals(b)


def _logical(function: Callable[..., Tensor]) -> Rule:
    return lambda _, *given: function(*(typed(x, DType.I1) for x in given))


def _bitwise(name: str, function: Binary) -> Rule:
    def rule(out: TensorType, a: Operand, b: Operand) -> Tensor:
        x, y = typed(a, out.dtype), typed(b, out.dtype)
        return function(x, y) if out.dtype.is_bool else apply(f"rocfuse.bit_{name}", x, y)

    return rule


def _invert(_: TensorType, x: Tensor) -> Tensor:
    return ~x if x.dtype.is_bool else apply("rocfuse.bit_xor", x, x.like(-1))


def _select(out: TensorType, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return where(typed(condition, DType.I1), typed(a, out.dtype), typed(b, out.dtype))


def _float_test(test: Callable[[Tensor], Tensor]) -> Rule:
    return lambda out, x: test(x) if x.dtype.is_float else expand(typed(0, DType.I1), out.shape)


def _sign(out: TensorType, x: Tensor) -> Tensor:
    """Unlike `hip.sign`, it gives 0 for NaN."""
    return x if x.dtype.is_bool else typed(x > 0, out.dtype) - typed(x < 0, out.dtype)


def _multiply(out: TensorType, a: Operand, b: Operand) -> Tensor:
    x, y = _operands(out, a, b)
    return x & y if out.dtype.is_bool else x * y


# fmt: off
_HIP = ("abs", "neg", "exp", "log", "sqrt", "reciprocal", "sin", "cos", "atan", "tanh", "erf")
_OURS = ("expm1", "log1p", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh")
_COMPARISONS: dict[str, Binary] = {
    "eq": Tensor.equals, "ne": _differ,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
}
_LOGIC: dict[str, Binary] = {"and": operator.and_, "or": operator.or_, "xor": _differ}
# fmt: on

RULES: Rules = {
    **{name: _named(f"hip.{name}") for name in _HIP},
    **{name: _named(f"rocfuse.{name}") for name in _OURS},
    **{f"{name}.Tensor {name}.Scalar": _comparison(test) for name, test in _COMPARISONS.items()},
    **{f"logical_{name}": _logical(function) for name, function in _LOGIC.items()},
    **{
        f"bitwise_{name}.Tensor bitwise_{name}.Scalar": _bitwise(name, function)
        for name, function in _LOGIC.items()
    },
    "add.Tensor add.Scalar": _sum(lambda x, y: x | y if x.dtype.is_bool else x + y),
    "sub.Tensor sub.Scalar": _subtract,
    "rsub.Tensor rsub.Scalar": lambda out, a, b, alpha: _subtract(out, b, a, alpha),
    "mul.Tensor mul.Scalar": _multiply,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
    "true_divide.Tensor true_divide.Scalar": _divide,
    "floor_divide floor_divide.Scalar": lambda out, a, b: _divide(out, a, b, "floor"),
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _remainder,
    "fmod.Tensor fmod.Scalar": _named("hip.mod", fmod=1),
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
    "exp2": lambda out, x: _power(out, 2.0, x),
    "log2": _named("rocfuse.log2"),
    "log10": _named("rocfuse.log10"),
    "rsqrt": _reciprocal_root,
    "sign sgn": _sign,
    "floor": _rounding(lambda x: apply("hip.floor", x)),
    "ceil": _rounding(lambda x: apply("hip.ceil", x)),
    "round": _rounding(lambda x: apply("hip.round", x)),
    "round.decimals": _round_to_decimals,
    "fma": _multiply_add,
    "trunc": _rounding(_truncated),
    "maximum": _named("hip.max"),
    "minimum": _named("hip.min"),
    "clamp clamp.Tensor hardtanh": _clamp,
    "clamp_min clamp_min.Tensor": lambda out, x, low: _clamp(out, x, low, None),
    "clamp_max clamp_max.Tensor": lambda out, x, high: _clamp(out, x, None, high),
    "logical_not": _logical(operator.invert),
    "bitwise_not": _invert,
    "__lshift__.Tensor __lshift__.Scalar bitwise_left_shift.Tensor": _named("rocfuse.shift_left"),
    "__rshift__.Tensor __rshift__.Scalar bitwise_right_shift.Tensor": _named("rocfuse.shift_right"),
    "isnan": _float_test(lambda x: apply("hip.isnan", x)),
    "isinf": _float_test(lambda x: abs(x).equals(math.inf)),
    "where.self": _select,
    "masked_fill.Scalar masked_fill.Tensor": lambda out, x, at, fill: _select(out, at, fill, x),
    "relu": lambda _, x: x.maximum(0),
    "sigmoid": _named("hip.sigmoid"),
    "silu": _named("hip.silu"),
    "gelu": lambda _, x, approximate: apply("hip.gelu", x, approximate=approximate),
    "leaky_relu": lambda _, x, slope: apply("hip.leaky_relu", x, alpha=float(slope)),
}
