"""Arithmetic, logic, casts and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import ml_dtypes

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import Calls, Node, Results, Rule, Rules, in_f32
from rocfuse.frontends.onnx.rules import data_layout
from rocfuse.frontends.vocabulary.bits import reinterpret
from rocfuse.frontends.vocabulary.operations import (
    cast,
    expand,
    reshape,
    saturating_cast,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import DType


def _direct(name: str, *attributes: str) -> Callable[[Node], Tensor]:
    return lambda node: apply(name, *node.tensors(), **{key: node[key] for key in attributes})


def _variadic(name: str) -> Callable[[Node], Tensor]:
    return lambda node: reduce(lambda a, b: apply(name, a, b), node.tensors())


_add_all = _variadic("hip.add")


def _pow(node: Node) -> Tensor:
    x, exponent = node.tensors()
    if x.dtype.is_float and exponent.known is not None and exponent.size == 1:
        x = reshape(x, (1,) * (exponent.rank - x.rank) + x.shape)
        power = float(exponent.known.item())
        return x * x if power == 2 else apply("hip.pow", x, exponent=power)
    if x.dtype == exponent.dtype:
        common = x.dtype
    elif x.dtype.is_float:
        common = DType.F64 if exponent.dtype is DType.F64 else x.dtype.widened
    else:
        common = DType.F64 if exponent.dtype.is_float else DType.I64
    return cast(apply("rocfuse.pow", cast(x, common), cast(exponent, common)), x.dtype)


def _largest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def _clip(node: Node) -> Tensor:
    """An absent bound is the type's last finite number, so no infinity comes out on that side."""
    x = node.x
    largest = _largest(x.dtype) if x.dtype.is_float else None
    low = node.optional(1) or node.get("min", largest and -largest)
    high = node.optional(2) or node.get("max", largest)
    for bound, limit in ((low, Tensor.maximum), (high, Tensor.minimum)):
        if bound is not None:
            bound = x.like(bound)
            x = limit(x, bound if x.rank else reshape(bound, ()))
    return x


def _converted(node: Node, x: Tensor, dtype: DType) -> Tensor:
    """An infinity saturates too, as opset 24 says and as runtimes do for earlier ones."""
    return saturating_cast(x, dtype) if node.get("saturate", 1) else cast(x, dtype)


def _testable(x: Tensor) -> Tensor:
    return widened(x) if x.dtype.is_fp8 else x


def _is_inf(node: Node) -> Tensor:
    x, positive, negative = _testable(node.x), node["detect_positive"], node["detect_negative"]
    if not positive and not negative:
        return expand(constant(False), x.shape)
    return (abs(x) if positive and negative else x).equals(math.inf if positive else -math.inf)


def _bit_cast(node: Node) -> Tensor:
    x, dtype = node.x, dtype_of(node["to"])
    is_whole = not (x.dtype.is_sub_byte or dtype.is_sub_byte)
    require(
        x.dtype.bytes == dtype.bytes and (is_whole or x.dtype.bits == dtype.bits),
        f"cannot view {x.dtype} as {dtype}",
    )
    return reinterpret(x, dtype)


def _dropout(node: Node) -> list[Tensor]:
    ratio = node.input(1).known if node.has(1) else None
    if node.has(2) and (ratio is None or ratio.any()) and node.scalar(2):
        require(node.has(1) and node.scalar(1) == 0, "is in training mode, which is random")
    kept = constant(True, DType.I1 if node.version >= 10 else node.x.dtype)
    return [node.x, expand(kept, node.x.shape)]


def _elu(x: Tensor, alpha: float) -> Tensor:
    return where(x < 0, apply("rocfuse.expm1", x) * alpha, x)


def _celu(node: Node) -> Tensor:
    x, alpha = node.x, float(node["alpha"])
    return x.maximum(0) + (apply("rocfuse.expm1", x / alpha) * alpha).minimum(0)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).maximum(0).minimum(1)


def _shrink(node: Node) -> Tensor:
    x = node.x if node.x.dtype.is_float else cast(node.x, DType.F64)
    bias, threshold = node["bias"], node["lambd"]
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


def _broadcasting(given: Rule | Callable[[Node], Results | Calls]) -> Rule:
    rule = given if isinstance(given, Rule) else Rule(given)
    return replace(rule, convert=lambda node: rule.convert(data_layout.broadcast(node)))


# fmt: off
_HIP = (
    "Add", "Sub", "Mul", "Div", "Equal", "Less", "And", "Or", "Not", "Where", "Abs", "Neg", "Sign",
    "Exp", "Sqrt", "Reciprocal", "Sin", "Cos", "Atan", "Tanh", "Erf", "Ceil", "Floor",
    "Round", "Sigmoid", "Softplus", "PRelu",
)
_BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Where", "Equal", "Less",
    "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr",
    "BitwiseXor", "BitShift",
)
# fmt: on
_OURS = ("Expm1", "Log1p", "Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh")

_RULES: Rules = {
    **{op_type: _direct(f"hip.{op_type.lower()}") for op_type in _HIP},
    **{op_type: _direct(f"rocfuse.{op_type.lower()}") for op_type in _OURS},
    "Mod": Rule(_direct("hip.mod", "fmod"), {"fmod": (0, 1)}),
    "Pow": _pow,
    "Min": _variadic("hip.min"),
    "Max": _variadic("hip.max"),
    "Sum": lambda node: in_f32(_add_all)(node) if node.has(2) else _add_all(node),
    "Mean": in_f32(lambda node: _add_all(node) / len(node.inputs)),
    "Clip": _clip,
    "Greater": lambda node: node.x > node.input(1),
    "GreaterOrEqual": lambda node: node.x >= node.input(1),
    "LessOrEqual": lambda node: node.x <= node.input(1),
    "Xor": lambda node: ~node.x.equals(node.input(1)),
    "IsInf": _is_inf,
    "IsNaN": lambda node: apply("hip.isnan", _testable(node.x)),
    "BitwiseAnd": _direct("rocfuse.bit_and"),
    "BitwiseOr": _direct("rocfuse.bit_or"),
    "BitwiseXor": _direct("rocfuse.bit_xor"),
    "BitwiseNot": lambda node: apply("rocfuse.bit_xor", node.x, node.x.like(-1)),
    "BitShift": Rule(
        lambda node: apply(f"rocfuse.shift_{node['direction'].lower()}", *node.tensors()),
        {"direction": ("LEFT", "RIGHT")},
    ),
    "Cast": lambda node: _converted(node, node.x, dtype_of(node["to"])),
    "CastLike": lambda node: _converted(node, node.x, node.input(1).dtype),
    "BitCast": _bit_cast,
    "Dropout": _dropout,
    "Relu": lambda node: node.x.maximum(0),
    "LeakyRelu": _direct("hip.leaky_relu", "alpha"),
    # ONNX Runtime has this op before opset 10 too.
    "ThresholdedRelu": Rule(
        in_f32(lambda node: where(node.x > node["alpha"], node.x, 0)), defaults={"alpha": 1.0}
    ),
    "Gelu": Rule(_direct("hip.gelu", "approximate"), {"approximate": ("none", "tanh")}),
    "Swish": _direct("hip.swish", "alpha"),
    "Elu": in_f32(lambda node: _elu(node.x, node["alpha"])),
    "Selu": in_f32(lambda node: _elu(node.x, node["alpha"]) * node["gamma"]),
    "Celu": in_f32(_celu),
    "HardSigmoid": in_f32(lambda node: _hard_sigmoid(node.x, node["alpha"], node["beta"])),
    "HardSwish": in_f32(lambda node: node.x * _hard_sigmoid(node.x, 1 / 6, 0.5)),
    "Mish": in_f32(lambda node: node.x * apply("hip.tanh", apply("hip.softplus", node.x))),
    "Softsign": in_f32(lambda node: node.x / (abs(node.x) + 1)),
    "Shrink": in_f32(_shrink),
}
RULES: Rules = {**_RULES, **{name: _broadcasting(_RULES[name]) for name in _BROADCASTING}}
