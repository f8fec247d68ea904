"""Pointwise ops. A row gives the scalar code for one element; 16-bit floats reach it as f32."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Syntax, Trait
from rocfuse.dialects.demands import Demand
from rocfuse.dialects.ops.rules import broadcast, require, require_broadcasts_to, require_one_dtype
from rocfuse.elements import activations, arithmetic, functions
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.site import Site
from rocfuse.elements.terms import apply
from rocfuse.elements.value import Value, fma, select
from rocfuse.types.datatypes import (
    ALL_TYPES,
    BOOLEANS,
    BYTES,
    FLOATS,
    INTEGERS,
    MOVABLE,
    NUMBERS,
    DType,
    TensorType,
)

ONNX_BOOL = 9
MUST_FIT = "rocfuse.must_fit"
"""Makes a cast refuse to load weights on "overflow", or if they leave the type's "range"."""
_USUAL, ARROW = Syntax(), Syntax(separator="->")


def pointwise(
    name: str,
    inputs: str,
    dtypes: frozenset[DType],
    compute: Callable[..., Value],
    traits: Trait = Trait.NONE,
    *,
    gives: Literal["same", "boolean", "declared"] = "same",
    syntax: Syntax = _USUAL,
    check: Callable[[Op], None] | None = None,
    divides: bool = False,
    **attributes: Attribute,
) -> Definition:
    """A row for `compute(hardware, *inputs, **attributes)`.

    If it `divides`, an integer 0 as its second input is an error.
    """
    names = tuple(inputs.split())

    def infer(op: Op) -> list[TensorType]:
        present = [n for n in range(len(op.inputs)) if op.has(n)]
        data = [n for n in present if names[n] != "condition"]
        require_one_dtype(op, data)
        if check:
            check(op)
        shape = broadcast([op.types[n].shape for n in present])
        dtype = DType.I1 if gives == "boolean" else op.types[data[0]].dtype
        if op.result_types and len(names) > 1:
            # As in hip-ep, the inputs need only broadcast to the result.
            require_broadcasts_to(shape, op.result.shape, "inputs")
            shape = op.result.shape
        if op.result_types and (
            gives == "declared" or (gives == "boolean" and op.result.dtype in BOOLEANS)
        ):
            dtype = op.result.dtype
        return [TensorType(shape, dtype)]

    def element(op: Op, site: Site) -> Element:
        operands = []
        for number, tensor in enumerate(op.types):
            if op.has(number):
                operands.append((yield site.read(number, site.at.broadcast_from(tensor.shape))))
        if op.demand:
            operands[1] = site.nonzero(operands[1])
        function = partial(compute, **op.attributes) if attributes else compute
        return apply(op.result.dtype, function, *operands)

    row = Definition(name, Kind.POINTWISE, names, infer, element, attributes, dtypes, syntax)
    return replace(row, demand=_divisor if divides else None, traits=traits)


def _divisor(op: Op) -> Demand | None:
    return None if op.types[1].dtype.is_float else Demand(1, "an integer is divided by zero")


def _library(name: str) -> Callable[[Hardware, Value], Value]:
    """An op of the math dialect: an instruction, or a call into the vendor's device library."""
    return lambda _, x: x.apply(f"math.{name}")


def _truth(x: Value) -> Value:
    return x if x.dtype.is_bool else x.differs(0)


def _cast(hardware: Hardware, x: Value, to: int, **_: str) -> Value:
    if to == ONNX_BOOL and hardware.result in BOOLEANS:
        return _truth(x)
    if x.dtype in BYTES and hardware.result is DType.F32:
        return hardware.of_byte(x)
    return hardware.saturated(x) if x.dtype is DType.F32 and hardware.result in BYTES else x


_CAST_ATTRIBUTES: dict[str, Any] = {
    "to": Attribute("i64"),
    MUST_FIT: Attribute("string", "", is_essential=False),
}


def _with_bias(approximate: str) -> Callable[..., Value]:
    def compute(hardware: Hardware, x: Value, bias: Value | None = None) -> Value:
        return activations.gelu(hardware, x if bias is None else x + bias, approximate)

    return compute


def _check_where(op: Op) -> None:
    dtype = op.types[0].dtype
    require(dtype in BOOLEANS | BYTES, f"needs a boolean condition, not {dtype}")


def _check_gelu(op: Op) -> None:
    kind = op["approximate"]
    require(kind in ("none", "tanh"), f'has approximate = "{kind}", not "none" or "tanh"')


def _check_mod(op: Op) -> None:
    require(op["fmod"] in (0, 1), f"has fmod = {op['fmod']}, not 0 or 1")


_BITS_OF = {DType.F16: DType.I16, DType.F32: DType.I32, DType.F64: DType.I64}
SAME_BITS = _BITS_OF | {bits: real for real, bits in _BITS_OF.items()} | {DType.UI16: DType.BF16}
"""What `rocfuse.bit_cast` gives for each type. A bf16's own bits are the high half of its f32's."""


def _bit_cast(hardware: Hardware, x: Value) -> Value:
    return convert(x, SAME_BITS.get(hardware.result, x.dtype)).bitcast(hardware.result)


_BIT_CAST = replace(
    pointwise("rocfuse.bit_cast", "x", frozenset(SAME_BITS), _bit_cast, Trait.NEEDS_DIGITS),
    infer=lambda op: [replace(op.types[0], dtype=SAME_BITS[op.types[0].dtype])],
)
_SUM = Trait.ADDITIVE | Trait.REPLAYABLE
_PRODUCT = Trait.LINEAR | Trait.MULTIPLYING | Trait.REPLAYABLE
_ADD = pointwise("hip.add", "lhs rhs", ALL_TYPES, lambda _, a, b: a + b, _SUM, syntax=ARROW)

# fmt: off
_CHAINED = (
    _ADD,
    pointwise("hip.sub", "lhs rhs", ALL_TYPES, lambda _, a, b: a - b, _SUM),
    pointwise("hip.mul", "lhs rhs", ALL_TYPES, lambda _, a, b: a * b, _PRODUCT, syntax=ARROW),
    pointwise("hip.min", "lhs rhs", ALL_TYPES, lambda _, a, b: a.minimum(b), _SUM),
    pointwise("hip.max", "lhs rhs", ALL_TYPES, lambda _, a, b: a.maximum(b), _SUM),
    pointwise("hip.div", "lhs rhs", NUMBERS, arithmetic.divide, _PRODUCT, divides=True),
    pointwise("hip.mod", "lhs rhs", NUMBERS, arithmetic.modulo, Trait.NEEDS_DIGITS,
              check=_check_mod, divides=True, fmod=Attribute("i64", 0)),
    pointwise("hip.equal", "lhs rhs", ALL_TYPES, lambda _, a, b: a.equals(b), gives="boolean"),
    pointwise("hip.less", "lhs rhs", ALL_TYPES, lambda _, a, b: a < b, gives="boolean"),
    pointwise("hip.and", "lhs rhs", BOOLEANS, lambda _, a, b: _truth(a) & _truth(b)),
    pointwise("hip.or", "lhs rhs", BOOLEANS, lambda _, a, b: _truth(a) | _truth(b)),
    pointwise("hip.not", "x", BOOLEANS, lambda _, x: ~_truth(x)),
    pointwise("hip.where", "condition x y", MOVABLE, lambda _, c, x, y: select(_truth(c), x, y),
              Trait.ADDITIVE, check=_check_where),
    pointwise("hip.abs", "x", ALL_TYPES, lambda _, x: abs(x)),
    pointwise("hip.neg", "x", ALL_TYPES, lambda _, x: -x, Trait.LINEAR | Trait.REPLAYABLE),
    pointwise("hip.sign", "x", ALL_TYPES, arithmetic.sign, Trait.BOUNDED),
    pointwise("hip.exp", "x", FLOATS, functions.exp, Trait.GROWING),
    pointwise("hip.log", "x", FLOATS, functions.log, Trait.BOUNDED),
    pointwise("hip.sqrt", "x", FLOATS, arithmetic.sqrt, Trait.REPLAYABLE),
    pointwise("hip.reciprocal", "x", FLOATS, arithmetic.reciprocal, Trait.REPLAYABLE),
    pointwise("hip.sin", "x", FLOATS, _library("sin"), Trait.BOUNDED | Trait.NEEDS_DIGITS),
    pointwise("hip.cos", "x", FLOATS, _library("cos"), Trait.BOUNDED | Trait.NEEDS_DIGITS),
    pointwise("hip.atan", "x", FLOATS, _library("atan"), Trait.BOUNDED),
    pointwise("hip.tanh", "x", FLOATS, functions.tanh, Trait.BOUNDED),
    pointwise("hip.erf", "x", FLOATS, functions.erf, Trait.BOUNDED),
    pointwise("hip.ceil", "x", FLOATS, _library("ceil"), Trait.NEEDS_DIGITS),
    pointwise("hip.floor", "x", FLOATS, _library("floor"), Trait.NEEDS_DIGITS),
    pointwise("hip.round", "x", FLOATS, _library("roundeven"),
              Trait.NEEDS_DIGITS | Trait.REPLAYABLE),
    pointwise("hip.sigmoid", "x", FLOATS, activations.sigmoid, Trait.BOUNDED),
    pointwise("hip.silu", "x", FLOATS, activations.silu, syntax=ARROW),
    pointwise("hip.softplus", "x", FLOATS, activations.softplus),
    pointwise("hip.leaky_relu", "x", FLOATS, lambda _, x, alpha: select(x < 0, x * alpha, x),
              alpha=Attribute("f64", 0.01)),
    pointwise("hip.gelu", "x", FLOATS, activations.gelu, check=_check_gelu,
              approximate=Attribute("string", "none")),
    pointwise("hip.bias_gelu", "x bias", FLOATS, _with_bias("none")),
    pointwise("hip.fast_gelu", "x bias?", FLOATS, _with_bias("tanh"),
              syntax=Syntax(clauses=("bias",))),
    pointwise("hip.cast", "x", MOVABLE, _cast, Trait.REPLAYABLE, gives="declared",
              **_CAST_ATTRIBUTES),
)

ROWS = (
    *(replace(row, traits=row.traits | Trait.CHAINED) for row in _CHAINED),
    replace(_ADD, name="hip.miopen.add"),
    pointwise("hip.swish", "x", FLOATS, activations.swish, alpha=Attribute("f64", 1.0)),
    pointwise("hip.prelu", "x slope", NUMBERS, lambda _, x, slope: select(x < 0, x * slope, x),
              Trait.MULTIPLYING),
    pointwise("hip.swiglu", "gate up", FLOATS, lambda h, gate, up: activations.silu(h, gate) * up),
    pointwise("hip.pow", "x", FLOATS, arithmetic.fixed_power, exponent=Attribute("f64")),
    pointwise("hip.isnan", "x", FLOATS, lambda _, x: x.differs(x), gives="boolean"),
    pointwise("rocfuse.fma", "a b c", FLOATS, lambda _, a, b, c: fma(a, b, c), Trait.GROWING),
    pointwise("rocfuse.log2", "x", FLOATS, functions.log2),
    pointwise("rocfuse.log10", "x", FLOATS, functions.log10),
    pointwise("rocfuse.pow", "x exponent", NUMBERS, arithmetic.power, Trait.GROWING),
    pointwise("rocfuse.less_equal", "lhs rhs", ALL_TYPES, lambda _, a, b: a <= b, gives="boolean"),
    _BIT_CAST,
    pointwise("rocfuse.bit_and", "lhs rhs", INTEGERS, lambda _, a, b: a & b),
    pointwise("rocfuse.bit_or", "lhs rhs", INTEGERS, lambda _, a, b: a | b),
    pointwise("rocfuse.bit_xor", "lhs rhs", INTEGERS, lambda _, a, b: a ^ b),
    pointwise("rocfuse.shift_left", "x amount", INTEGERS, arithmetic.shift_left),
    pointwise("rocfuse.shift_right", "x amount", INTEGERS, arithmetic.shift_right),
    pointwise("rocfuse.tan", "x", FLOATS, _library("tan"), Trait.NEEDS_DIGITS),
    *(pointwise(f"rocfuse.{name}", "x", FLOATS, _library(name), Trait.GROWING)
      for name in ("expm1", "sinh", "cosh")),
    *(pointwise(f"rocfuse.{name}", "x", FLOATS, _library(name))
      for name in ("log1p", "asin", "acos", "asinh", "acosh", "atanh")),
)
# fmt: on
