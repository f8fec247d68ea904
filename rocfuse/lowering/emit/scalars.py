"""The numbers that a kernel is passed in place of symbolic extents, and what it takes for granted.

The host does the dividing, and the kernel only scales and adds. The length of a cache is the
exception: a kernel loads it, and works out all that depends on it.
"""

import math
from collections.abc import Mapping
from functools import reduce

from rocfuse import mlir
from rocfuse.elements.convert import convert
from rocfuse.elements.value import Value, register_type
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.extremes import at_least, mentions
from rocfuse.types.extents.symbolic import (
    Atom,
    Call,
    Condition,
    Monomial,
    Symbolic,
    bounds,
    of,
    polynomial,
    surely,
    symbols_in,
    terms_of,
)
from rocfuse.types.extents.values import call

_COARSE = 1024


class Scalars:
    def __init__(self, entry: ir.Block, is_wide: bool, lengths: Mapping[str, int]) -> None:
        """A kernel that is not wide assumes whatever lets it count in 32 bits.

        `lengths` has the symbols to load, with the numbers of the arguments that hold them.
        """
        self._entry, self.is_wide, self.lengths = entry, is_wide, lengths
        self._computed: dict[Atom, Value] = {}
        self._start: ir.Operation | None = None
        """What depends on a length is computed in front of this op, so that all code can use it."""
        self.arguments: dict[int, Value] = {}
        """The i64 argument for each expression. They follow the other arguments in this order."""
        self.guard = Guard()

    def value(self, extent: int, dtype: DType) -> Value:
        if not isinstance(extent, Symbolic):
            return Value.constant(extent, dtype)
        # Unrolled code has many multiples of a few strides, so only the products are passed.
        parts = [
            Value.constant(n, dtype) if not atoms else self._product(atoms, n, dtype)
            for atoms, n in extent.terms.items()
        ]
        return reduce(Value.__add__, parts)

    def _product(self, atoms: Monomial, factor: int, dtype: DType) -> Value:
        loaded = [atom for atom in atoms if mentions(of(atom), self.lengths)]
        passed = tuple(atom for atom in atoms if atom not in loaded)
        parts = [*map(self._on_device, loaded), *([self._argument(passed)] if passed else [])]
        value = reduce(Value.__mul__, (convert(part, dtype) for part in parts))
        return value if factor == 1 else value * factor

    def _argument(self, atoms: Monomial) -> Value:
        if (extent := polynomial({atoms: 1})) not in self.arguments:
            argument = self._entry.add_argument(register_type(DType.I64), ir.Location.current)
            self.arguments[extent] = Value(argument, DType.I64)
        return self.arguments[extent]

    def _on_device(self, atom: Atom) -> Value:
        if atom not in self._computed:
            if self._start is None:
                self._start = self._entry.operations[0].operation
            with ir.InsertionPoint(self._start):
                value = self._load(atom) if isinstance(atom, Symbol) else self._call(atom)
            self._computed[atom] = value
        return self._computed[atom]

    def _load(self, length: Symbol) -> Value:
        index, buffer = ir.IndexType.get(), self._entry.arguments[self.lengths[length.name]]
        zero = mlir.create("arith.constant", (), index, value=ir.IntegerAttr.get(index, 0))
        word = mlir.create("memref.load", [buffer, zero], register_type(DType.I64))
        return convert(Value(word, DType.I64), DType.I32)

    def _call(self, atom: Call) -> Value:
        ends = (end for x in atom.arguments for end in bounds(x))
        dtype = DType.I32 if all(abs(end) < 2**31 for end in ends) else DType.I64
        first, *rest = (self.value(x, dtype) for x in atom.arguments)
        match atom.function:
            case "min":
                return first.minimum(*rest)
            case "max":
                return first.maximum(*rest)
            case "log2":
                return dtype.bits - (first.maximum(1) - 1).apply("math.ctlz")
            case "div" if surely(atom.arguments[0] >= 0):
                return first.apply("arith.divui", rest[0].maximum(1))
            case "div":
                sign = first >> dtype.bits - 1  # the complement of a negative number rounds down
                return (first ^ sign).apply("arith.divui", rest[0].maximum(1)) ^ sign
        raise NotImplementedError(f"a kernel cannot compute {atom}")

    def is_small(self, comparison: bool) -> bool:
        """Whether a size stays within a limit. If that is open, a narrow kernel assumes so."""
        if not isinstance(comparison, Condition):
            return comparison
        if not self.is_wide:
            self.guard.assume(at_least(comparison.slack, self.lengths))
        return not self.is_wide

    def counter_type(self, low: int, high: int) -> DType:
        fits = self.is_small(high < 2**31) and self.is_small(low >= -(2**31))
        return DType.I32 if fits else DType.I64

    def quotient(self, number: Value, divisor: int) -> Value:
        """Divide a non-negative number by multiplying. For a constant divisor, LLVM does so."""
        if not isinstance(divisor, Symbolic):
            return number.apply("arith.divui", divisor)
        if mentions(divisor, self.lengths):
            return number.apply("arith.divui", self.value(divisor, number.dtype).maximum(1))
        factor = self.value(call("reciprocal", divisor, number.dtype.bits), number.dtype)
        operands, types = [(number + number).ssa, factor.ssa], [number.ssa.type] * 2
        high = ir.Operation.create("arith.mului_extended", types, operands).results[1]
        shift = self.value(call("log2", divisor), number.dtype)
        return Value(high, number.dtype).apply("arith.shrui", shift)

    def remainder(self, number: Value, modulus: int) -> Value:
        if not isinstance(modulus, Symbolic):
            return number.apply("arith.remui", modulus)
        return number - self.quotient(number, modulus) * self.value(modulus, number.dtype)


class Guard:
    """The limits within which 32-bit indexing is right. Launches check each, so few are kept."""

    def __init__(self) -> None:
        self.slacks: list[int] = []
        self._seen: set[int] = set()

    def assume(self, slack: int) -> None:
        """Assume that the expression is >= 0."""
        if slack in self._seen:
            return
        self._seen.add(slack)
        new = _as_limit(slack) if _counts_up(slack) else slack
        if not any(_implies(old, new) for old in self.slacks):
            self.slacks = [*(old for old in self.slacks if not _implies(new, old)), new]


def _counts_up(slack: int) -> bool:
    return all(atom.least >= 0 for atoms in terms_of(slack) for atom in atoms)


def _as_limit(slack: int) -> int:
    """Return a stricter form of `slack` that is only a constant minus some sizes."""
    kept = ((atoms, n) for atoms, n in terms_of(slack).items() if n < 0 or not atoms)
    return sum(n * math.prod(map(_rounded_up, atoms)) for atoms, n in kept)


def _rounded_up(atom: Atom) -> int:
    """Round a quotient up, so that the many neighbours in unrolled code share one limit."""
    if isinstance(atom, Symbol) or atom.function != "div" or not symbols_in(atom.arguments[1]):
        return of(atom)
    number, divisor = atom.arguments
    offset = terms_of(number).get((), 0)
    return of(Call("div", number - offset + max(offset + -offset % _COARSE, _COARSE), divisor))


def _implies(strict: int, loose: int) -> bool:
    """Whether each size takes at least as large a share of the limit in `strict` as in `loose`."""
    ours, theirs = terms_of(strict), terms_of(loose)
    our_limit, their_limit = ours.get((), 0), theirs.get((), 0)
    if min(our_limit, their_limit) <= 0 or not (_counts_up(strict) and _counts_up(loose)):
        return strict == loose
    # The sizes' factors are negative, so the lesser quotient is the larger share.
    return all(
        ours.get(x, 0) * their_limit <= theirs.get(x, 0) * our_limit for x in {*ours, *theirs}
    )
