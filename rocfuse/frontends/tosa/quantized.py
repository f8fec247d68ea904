"""TOSA's fixed-point scaling and its lookup tables."""

from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.ops.gathers import CLAMPED
from rocfuse.frontends.tosa.elementwise import saturated, unsigned
from rocfuse.frontends.tosa.node import Rules, TosaNode, dtype_of
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType


def _rescale(node: TosaNode) -> ir.Value:
    """`(x - zero_in) * multiplier >> shift`, rounded, plus `zero_out`. Channels come last."""
    x, multiplier, amount, zero_in, zero_out = node.inputs
    if max(dtype_of(x).bits, node.dtype.bits) > 32:
        raise Unsupported("works on more than 32 bits")

    def wide(value: ir.Value, is_unsigned: bool = False) -> ir.Value:
        read = node.build.cast(value, unsigned(dtype_of(value))) if is_unsigned else value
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
    limited = saturated(node, y, unsigned(dtype) if node["output_unsigned"] else dtype)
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
    entries, index = (
        node.build.cast(entries, DType.I32),
        node.apply("rocfuse.shift_right", place, 7),
    )
    base = node.apply("hip.gather", entries, index, **CLAMPED)
    following = node.apply("hip.gather", entries, node.apply("hip.add", index, 1), **CLAMPED)
    slope, fraction = (
        node.apply("hip.sub", following, base),
        node.apply("rocfuse.bit_and", place, 127),
    )
    return node.apply(
        "hip.add", node.apply("hip.mul", base, 128), node.apply("hip.mul", slope, fraction)
    )


RULES: Rules = {"rescale": _rescale, "table": _table}
