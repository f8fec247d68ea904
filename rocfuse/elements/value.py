"""Scalar code: SSA values that know their type and have Python's operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.mlir import ir
from rocfuse.types import arrays
from rocfuse.types.datatypes import FLOATS, DType

# Predicate numbers of arith.cmpf, and of arith.cmpi when signed and unsigned.
_PREDICATES = {
    "==": (1, 0, 0),
    "!=": (13, 1, 1),
    "<": (4, 2, 6),
    "<=": (5, 3, 7),
    ">": (2, 4, 8),
    ">=": (3, 5, 9),
}


def register_type(dtype: DType, lanes: int = 1) -> ir.Type:
    """The signless MLIR type that holds `lanes` elements."""
    is_byte = dtype.is_sub_byte or dtype.is_fp8
    name = "i8" if is_byte else dtype.value if dtype.is_float else f"i{dtype.bits}"
    return ir.Type.parse(name if lanes == 1 else f"vector<{lanes}x{name}>")


@dataclass(frozen=True, eq=False)
class Value:
    """One element, or `lanes` of them in a vector. A scalar or a number meeting a vector spreads.

    Each operator is one IEEE or wrapping operation; nothing is contracted or promoted.
    """

    ssa: ir.Value
    dtype: DType
    lanes: int = 1

    @staticmethod
    def constant(number: float, dtype: DType, lanes: int = 1) -> Value:
        if dtype.is_fp8:
            code = arrays.convert(np.array(float(number)), dtype).view(np.uint8).item()
            return Value.constant(code, DType.I8, lanes).bitcast(dtype)
        scalar = register_type(dtype)
        if dtype.is_float:
            attribute = ir.FloatAttr.get(scalar, float(number))
        else:
            half = 1 << (dtype.bits - 1)
            attribute = ir.IntegerAttr.get(scalar, (int(number) + half) % (2 * half) - half)
        result = register_type(dtype, lanes)
        if lanes > 1:
            attribute = ir.DenseElementsAttr.get_splat(result, attribute)
        return Value(mlir.create("arith.constant", (), result, value=attribute), dtype, lanes)

    @staticmethod
    def join(parts: Sequence[Value]) -> Value:
        """Concatenate `parts` into one vector."""
        if len(parts) == 1:
            return parts[0]
        first, half = parts[0], len(parts) // 2
        if len(parts) % 2 == 0 and all(part.lanes == first.lanes > 1 for part in parts):
            a, b = Value.join(parts[:half]), Value.join(parts[half:])
            lanes = 2 * a.lanes
            every, result = ir.DenseI64ArrayAttr.get([*range(lanes)]), register_type(a.dtype, lanes)
            both = mlir.create("vector.shuffle", [a.ssa, b.ssa], result, mask=every)
            return Value(both, a.dtype, lanes)
        elements = [element.ssa for part in parts for element in part.elements()]
        result = register_type(parts[0].dtype, len(elements))
        joined = mlir.create("vector.from_elements", elements, result)
        return Value(joined, parts[0].dtype, len(elements))

    def elements(self) -> list[Value]:
        return [self.slice(lane, 1) for lane in range(self.lanes)]

    def slice(self, start: int, count: int) -> Value:
        return self if count == self.lanes else self.pick(range(start, start + count))

    def pick(self, lanes: Sequence[int]) -> Value:
        result, chosen = register_type(self.dtype, len(lanes)), ir.DenseI64ArrayAttr.get([*lanes])
        if len(lanes) == 1:
            part = mlir.create("vector.extract", [self.ssa], result, static_position=chosen)
        else:
            part = mlir.create("vector.shuffle", [self.ssa, self.ssa], result, mask=chosen)
        return Value(part, self.dtype, len(lanes))

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        spread = mlir.create("vector.broadcast", [self.ssa], register_type(self.dtype, lanes))
        return Value(spread, self.dtype, lanes)

    def like(self, number: float) -> Value:
        return Value.constant(number, self.dtype, self.lanes)

    def apply(
        self, name: str, *others: Operand, to: DType | None = None, **attributes: ir.Attribute
    ) -> Value:
        """The MLIR op `name` on this value and `others`, giving this type or `to`."""
        operands = aligned(self, *others)
        dtype, lanes = to or self.dtype, operands[0].lanes
        result = register_type(dtype, lanes)
        ssa = mlir.create(name, [x.ssa for x in operands], result, **attributes)
        return Value(ssa, dtype, lanes)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type of the same width."""
        if self.dtype in FLOATS or dtype in FLOATS:
            return self.apply("arith.bitcast", to=dtype)
        return Value(self.ssa, dtype, self.lanes)

    def regrouped(self, dtype: DType) -> Value:
        """The same bits as wider or narrower elements."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        name = "llvm.bitcast" if 1 in (lanes, self.lanes) else "vector.bitcast"
        return Value(mlir.create(name, [self.ssa], register_type(dtype, lanes)), dtype, lanes)

    def _by_type(self, floats: str, signed: str, unsigned: str, other: Operand) -> Value:
        name = floats if self.dtype.is_float else signed if self.dtype.is_signed else unsigned
        return self.apply(f"arith.{name}", other)

    def _compare(self, relation: str, other: Operand) -> Value:
        column = 0 if self.dtype.is_float else 1 if self.dtype.is_signed else 2
        name = "arith.cmpf" if self.dtype.is_float else "arith.cmpi"
        predicate = mlir.i64(_PREDICATES[relation][column])
        return self.apply(name, other, to=DType.I1, predicate=predicate)

    def __add__(self, other: Operand) -> Value:
        return self._by_type("addf", "addi", "addi", other)

    def __sub__(self, other: Operand) -> Value:
        return self._by_type("subf", "subi", "subi", other)

    def __mul__(self, other: Operand) -> Value:
        return self._by_type("mulf", "muli", "muli", other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers truncate. An integer divisor must not be zero, nor the quotient overflow."""
        return self._by_type("divf", "divsi", "divui", other)

    def __mod__(self, other: Operand) -> Value:
        """C's remainder, with the sign of the dividend."""
        return self._by_type("remf", "remsi", "remui", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, number: float) -> Value:
        return self.like(number) - self

    def __rtruediv__(self, number: float) -> Value:
        return self.like(number) / self

    def __neg__(self) -> Value:
        return self.apply("arith.negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return self.apply("math.absf")
        return self.maximum(-self) if self.dtype.is_signed else self

    def __and__(self, other: Operand) -> Value:
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("arith.xori", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply("arith.shrsi" if self.dtype.is_signed else "arith.shrui", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def differs(self, other: Operand) -> Value:
        """The result is also true where either side is NaN."""
        return self._compare("!=", other)

    def maximum(self, other: Operand) -> Value:
        """The result is NaN if either side is."""
        return self._by_type("maximumf", "maxsi", "maxui", other)

    def minimum(self, other: Operand) -> Value:
        """The result is NaN if either side is."""
        return self._by_type("minimumf", "minsi", "minui", other)

    def at_least(self, bound: float) -> Value:
        """A NaN becomes the bound, which makes this one instruction everywhere."""
        return self.apply("arith.maxnumf", bound)

    def at_most(self, bound: float) -> Value:
        """A NaN becomes the bound."""
        return self.apply("arith.minnumf", bound)

    def with_sign_of(self, other: Value) -> Value:
        return self.apply("math.copysign", other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only at run time; use select()")


Operand = Value | float


def aligned(first: Value, *others: Operand) -> list[Value]:
    """Bring all operands to one width. Numbers become constants of the first operand's type."""
    lanes = max(x.lanes for x in (first, *others) if isinstance(x, Value))
    return [
        x.spread(lanes) if isinstance(x, Value) else Value.constant(x, first.dtype, lanes)
        for x in (first, *others)
    ]


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """At least one of the two choices must be a Value, to give the type."""
    typed = next(x for x in (then, otherwise) if isinstance(x, Value))
    _, chooser, yes, no = aligned(typed, condition, then, otherwise)
    if typed.dtype.bits == 8 and condition.lanes == 1 and yes.lanes % 4 == 0:
        # LLVM would take the bytes apart, choose each, and pack them again.
        words = select(condition, yes.regrouped(DType.I32), no.regrouped(DType.I32))
        return words.regrouped(typed.dtype)
    return chooser.apply("arith.select", yes, no, to=typed.dtype)


def fma(x: Value, y: Operand, z: Operand) -> Value:
    """`x * y + z`, rounded once."""
    return x.apply("math.fma", y, z) if x.dtype.is_float else x * y + z


def intrinsic(name: str, first: Value, *others: Value, to: DType | None = None) -> Value:
    """A call of an LLVM intrinsic that MLIR has no op for, giving the type of `first` or `to`."""
    attributes = intrinsic_attributes(name, 1 + len(others))
    return first.apply("llvm.call_intrinsic", *others, to=to, **attributes)


def intrinsic_attributes(name: str, operands: int) -> dict[str, ir.Attribute]:
    return {
        "intrin": ir.StringAttr.get(name),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([operands, 0]),
    }
