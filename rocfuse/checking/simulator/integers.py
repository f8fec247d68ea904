"""Integer arithmetic. It wraps, and never traps, since inactive lanes may hold anything."""

from collections.abc import Callable

import numpy as np

from rocfuse.checking.simulator.chips import Chip
from rocfuse.checking.simulator.semantics import Function, Meaning, Pure, Rule, integer_attribute
from rocfuse.checking.simulator.values import type_of, unsigned
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array

Binary = Callable[[Array, Array], Array]


def as_signed(value: Array) -> Array:
    """A true i1 is -1."""
    return -value.astype(np.int8) if value.dtype.kind == "b" else value


def as_unsigned(value: Array) -> Array:
    return value.astype(np.uint8) if value.dtype.kind == "b" else unsigned(value)


def _on_unsigned(function: Binary) -> Binary:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _shift(function: Binary) -> Binary:
    # Shifting by the width or more is poison. NumPy's tidy 0 would hide a reliance on it.
    return lambda a, b: function(a, b & (8 * a.itemsize - 1))


def _divide_toward_zero(a: Array, b: Array) -> Array:
    quotient: Array = a // b
    if a.min() >= 0 and b.min() >= 0:
        return quotient
    return quotient + ((quotient * b != a) & ((a ^ b) < 0))  # type: ignore[no-any-return]


def _divide_up(a: Array, b: Array) -> Array:
    quotient = a // b
    return quotient + (quotient * b != a)  # type: ignore[no-any-return]


def _multiply_unsigned(a: Array, b: Array) -> tuple[Array, Array]:
    x, y = unsigned(a), unsigned(b)
    if a.itemsize < 8:
        high = (x.astype(np.uint64) * y.astype(np.uint64)) >> 8 * a.itemsize
    else:
        x1, x0, y1, y0 = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
        middle = x1 * y0 + (x0 * y0 >> 32)
        high = x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)
    return a * b, high.astype(a.dtype)


def _multiply_signed(a: Array, b: Array) -> tuple[Array, Array]:
    low, high = _multiply_unsigned(a, b)
    return low, high - b * (a < 0) - a * (b < 0)


def _count_ones(value: Array) -> Array:
    ones: Array = np.bitwise_count(unsigned(value))
    return ones.astype(value.dtype)


def _count_leading_zeros(value: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return _count_ones(~value)


_BITWISE: dict[str, Function] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}

_ARITHMETIC: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _divide_toward_zero,
    "arith.divui": _on_unsigned(np.floor_divide),
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _divide_up,
    "arith.ceildivui": _on_unsigned(_divide_up),
    "arith.remsi": np.fmod,
    "arith.remui": _on_unsigned(lambda a, b: a - a // b * b),  # NumPy's % is far slower than //
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.shli": _shift(np.left_shift),
    "arith.shrsi": _shift(np.right_shift),
    "arith.shrui": _on_unsigned(_shift(np.right_shift)),
    "math.absi": np.abs,
    "math.ctlz": _count_leading_zeros,
    "math.cttz": lambda value: _count_ones(~value & (value - 1)),
    "math.ctpop": _count_ones,
}

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def _arithmetic(op: ir.Operation, chip: Chip) -> Meaning:
    function = _ARITHMETIC[op.name]
    if str(op.result.type).endswith(("i1", "i1>")):
        if op.name == "math.ctlz" or op.name == "math.cttz":
            return Pure(np.logical_not)
        if op.name == "math.ctpop":
            return Pure(lambda bit: bit)
        return Pure(lambda *bits: function(*map(as_signed, bits)) & 1 != 0)
    return Pure(function)


def _compare(op: ir.Operation, chip: Chip) -> Meaning:
    predicate = integer_attribute(op, "predicate")  # eq, ne, 4 signed orderings, 4 unsigned
    if predicate < 2:
        return Pure(np.not_equal if predicate else np.equal)
    ordering = _ORDERINGS[(predicate - 2) % 4]
    read = as_signed if predicate < 6 else as_unsigned
    return Pure(lambda a, b: ordering(read(a), read(b)))


def _cast(read: Callable[[Array], Array]) -> Rule:
    def rule(op: ir.Operation, chip: Chip) -> Meaning:
        dtype = type_of(op.result).dtype
        if dtype.kind == "b":
            return Pure(lambda value: value & 1 != 0)
        return Pure(lambda value: read(value).astype(dtype, copy=False))

    return rule


RULES: dict[str, Rule] = {
    **dict.fromkeys(_BITWISE, lambda op, chip: Pure(_BITWISE[op.name])),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("arith.extsi", "arith.trunci", "arith.index_cast"), _cast(as_signed)),
    **dict.fromkeys(("arith.extui", "arith.index_castui"), _cast(as_unsigned)),
    "arith.cmpi": _compare,
    "arith.mului_extended": lambda op, chip: Pure(_multiply_unsigned),
    "arith.mulsi_extended": lambda op, chip: Pure(_multiply_signed),
}
