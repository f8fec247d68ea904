"""TOSA's elementwise ops, including its fixed-point scaling and its lookup tables."""

import math

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.gathers import CLAMPED
from rocfuse.dialects.ops.rules import broadcast
from rocfuse.frontends.tosa.node import Rule, Rules, TosaNode, dtype_of, static_type
from rocfuse.mlir import ir
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import DType


def _unsigned(dtype: DType) -> DType:
    return DType(f"ui{dtype.bits}")


def _as(name: str) -> Rule:
    return lambda node: node.apply(name, *node.inputs)


def _mirrored(name: str) -> Rule:
    return lambda node: node.apply(name, *reversed(node.inputs))


def without_nan(node: TosaNode, x: ir.Value, stand_in: ir.Value | float) -> ir.Value:
    other = stand_in if isinstance(stand_in, ir.Value) else node.build.scalar(stand_in, dtype_of(x))
    return node.build.op("hip.where", node.apply("hip.isnan", x), other, x)


def _extreme(name: str) -> Rule:
    def convert(node: TosaNode) -> ir.Value:
        a, b = node.inputs
        if node.ignores_nan:
            a, b = without_nan(node, a, b), without_nan(node, b, a)
        return node.apply(name, a, b)

    return convert


def _clamp(node: TosaNode) -> ir.Value:
    least, most = node["min_val"], node["max_val"]
    x = without_nan(node, node.x, least) if node.ignores_nan else node.x
    if least != -math.inf:
        x = node.apply("hip.max", x, least)
    return x if most == math.inf else node.apply("hip.min", x, most)


def _mul(node: TosaNode) -> ir.Value:
    *factors, amount = node.inputs
    dtype = node.dtype
    shift = 0 if dtype.is_float else node.required_number(amount, "shift")
    if not 0 <= shift < 64:
        raise Unsupported(f"has a shift of {shift}")
    wide = DType.I64 if shift else dtype
    product = node.apply("hip.mul", *(node.build.cast(x, wide) for x in factors))
    if shift:
        product = node.apply("hip.add", product, 2 ** (shift - 1))
        product = node.apply("rocfuse.shift_right", product, shift)
    return node.build.cast(product, dtype)


def _negate(node: TosaNode) -> ir.Value:
    x, zero_in, zero_out = node.inputs
    dtype = node.dtype
    if dtype.is_float or dtype.bits >= 32:
        return node.apply("hip.neg", x)
    negated = node.apply(
        "hip.sub", node.build.cast(zero_out, DType.I32), node.centred(x, zero_in, DType.I32)
    )
    return _saturated(node, negated, dtype)


def _saturated(node: TosaNode, x: ir.Value, dtype: DType) -> ir.Value:
    return node.build.cast(node.clamped(x, *bounds(dtype)), dtype)


def _pow(node: TosaNode) -> ir.Value:
    base, exponent = map(node.number, node.inputs)
    if exponent == 0.5 and base is not None and base > 0:
        # GELU's sqrt(2 / pi) comes like this, and has to be one number to be recognised.
        root = node.build.scalar(math.sqrt(base), node.dtype)
        return node.build.expand(root, broadcast([static_type(x).shape for x in node.inputs]))
    return node.apply("rocfuse.pow", *node.inputs)


def _cast(node: TosaNode) -> ir.Value:
    x, source, dtype = node.x, dtype_of(node.x), node.dtype
    if node["input_unsigned"] and source.is_signed:
        x = node.build.cast(x, _unsigned(source))
    rounds = source.is_float and not dtype.is_float and not dtype.is_bool
    return node.build.cast(node.apply("hip.round", x) if rounds else x, dtype)


def _logical_right_shift(node: TosaNode) -> ir.Value:
    dtype = node.dtype
    operands = (node.build.cast(x, _unsigned(dtype)) for x in node.inputs)
    return node.build.cast(node.apply("rocfuse.shift_right", *operands), dtype)


def _arithmetic_right_shift(node: TosaNode) -> ir.Value:
    x, amount = node.inputs
    shifted = node.apply("rocfuse.shift_right", x, amount)
    if not node["round"]:
        return shifted
    last_out = node.apply("rocfuse.shift_right", x, node.apply("hip.sub", amount, 1))
    carry = node.apply("rocfuse.bit_and", last_out, node.apply("hip.min", amount, 1))
    return node.apply("hip.add", shifted, carry)


def _clz(node: TosaNode) -> ir.Value:
    """Count the leading zeros by bisection."""
    dtype = node.dtype
    x = node.build.cast(node.x, _unsigned(dtype))
    count = node.build.scalar(dtype.bits, _unsigned(dtype))
    for step in (dtype.bits >> n for n in range(1, dtype.bits.bit_length())):
        upper = node.apply("rocfuse.shift_right", x, step)
        is_empty = node.apply("hip.equal", upper, 0)
        count = node.apply("hip.where", is_empty, count, node.apply("hip.sub", count, step))
        x = node.apply("hip.where", is_empty, x, upper)
    return node.build.cast(node.apply("hip.sub", count, x), dtype)


def _rescale(node: TosaNode) -> ir.Value:
    """`(x - zero_in) * multiplier >> shift`, rounded, plus `zero_out`. Channels come last."""
    x, multiplier, amount, zero_in, zero_out = node.inputs
    if max(dtype_of(x).bits, node.dtype.bits) > 32:
        raise Unsupported("works on more than 32 bits")

    def wide(value: ir.Value, is_unsigned: bool = False) -> ir.Value:
        read = node.build.cast(value, _unsigned(dtype_of(value))) if is_unsigned else value
        return node.build.cast(read, DType.I64)

    value = node.apply("hip.sub", *(wide(v, node["input_unsigned"]) for v in (x, zero_in)))
    shift = wide(amount)
    half = node.apply("rocfuse.shift_left", 1, node.apply("hip.sub", shift, 1))
    if node["rounding_mode"] == "DOUBLE_ROUND":
        away = node.apply("hip.add", half, 2**30), node.apply("hip.sub", half, 2**30)
        twice = node.apply("hip.where", node.apply("rocfuse.less_equal", 0, value), *away)
        half = node.apply("hip.where", node.apply("hip.less", 31, shift), twice, half)
    scaled = node.apply("hip.add", node.apply("hip.mul", value, wide(multiplier)), half)
    y = node.apply("rocfuse.shift_right", scaled, shift)
    y = node.apply("hip.add", y, wide(zero_out, node["output_unsigned"]))
    dtype = node.dtype
    limited = _saturated(node, y, _unsigned(dtype) if node["output_unsigned"] else dtype)
    return node.build.cast(limited, dtype)


def _table(node: TosaNode) -> ir.Value:
    """An i8 picks one of 256 entries. An i16 interpolates among 513, with 7 bits of fraction."""
    x, entries = node.inputs
    bits = dtype_of(x).bits
    if bits not in (8, 16):
        raise Unsupported(f"looks up {dtype_of(x)}")
    place = node.apply("hip.add", node.build.cast(x, DType.I32), 2 ** (bits - 1))
    if bits == 8:
        return node.apply("hip.gather", entries, place, **CLAMPED)
    entries = node.build.cast(entries, DType.I32)
    index = node.apply("rocfuse.shift_right", place, 7)
    base = node.apply("hip.gather", entries, index, **CLAMPED)
    following = node.apply("hip.gather", entries, node.apply("hip.add", index, 1), **CLAMPED)
    slope = node.apply("hip.sub", following, base)
    fraction = node.apply("rocfuse.bit_and", place, 127)
    return node.apply(
        "hip.add", node.apply("hip.mul", base, 128), node.apply("hip.mul", slope, fraction)
    )


_SAME_NAME = "abs add sub ceil floor exp log sin cos tanh erf sigmoid reciprocal equal"

RULES: Rules = {
    **{name: _as(f"hip.{name}") for name in _SAME_NAME.split()},
    **{f"logical_{name}": _as(f"hip.{name}") for name in ("and", "or", "not")},
    **{f"bitwise_{name}": _as(f"rocfuse.bit_{name}") for name in ("and", "or", "xor")},
    "logical_xor": lambda node: node.apply("hip.not", node.apply("hip.equal", *node.inputs)),
    "bitwise_not": lambda node: node.apply("rocfuse.bit_xor", node.x, -1),
    "logical_left_shift": _as("rocfuse.shift_left"),
    "logical_right_shift": _logical_right_shift,
    "arithmetic_right_shift": _arithmetic_right_shift,
    "clz": _clz,
    "intdiv": _as("hip.div"),
    "select": _as("hip.where"),
    "greater": _mirrored("hip.less"),
    "greater_equal": _mirrored("rocfuse.less_equal"),
    "maximum": _extreme("hip.max"),
    "minimum": _extreme("hip.min"),
    "rsqrt": lambda node: node.apply("hip.reciprocal", node.apply("hip.sqrt", node.x)),
    "clamp": _clamp,
    "mul": _mul,
    "negate": _negate,
    "pow": _pow,
    "cast": _cast,
    "rescale": _rescale,
    "table": _table,
}
