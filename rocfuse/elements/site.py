"""What an op's element rule is given: where it is asked for, and how to ask for its inputs."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import count

from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Mask, Var, constant, mask_of
from rocfuse.elements.position import Position
from rocfuse.elements.terms import Checked, Count, Literal, Lookup, Term, apply, converted
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import Symbolic, greatest, least, surely


@dataclass(frozen=True)
class Read:
    """A request for one element of input number `input`, wanted only where `mask` holds."""

    input: int
    position: Position
    mask: Mask


def answered(rule: Generator[Read, Term, Term], answer: Callable[[Read], Term]) -> Term:
    """Run an element rule to its end, with `answer` giving the term for each of its reads."""
    try:
        read = next(rule)
        while True:
            read = rule.send(answer(read))
    except StopIteration as finished:
        term: Term = finished.value
        return term


def fold_variable(extent: int, depth: int = 0) -> Var:
    """Folds of one extent share their variable, so that they share the terms under them."""
    return Var(f"r{depth}", extent)


def extent_term(extent: int) -> Term:
    is_open = isinstance(extent, Symbolic)
    return Count(DType.I64, constant(extent)) if is_open else Literal(DType.I64, extent)


def _is_outside(_: Hardware, x: Value, low: Value, high: Value) -> Value:
    return (x < low) | (x > high)


@dataclass(frozen=True)
class Site:
    at: Position
    result: int
    mask: Mask
    """Where this fails the element is thrown away, and `at` may lie outside the tensor."""
    serials: Iterator[int]
    check: int | None = None
    """The number under which the op records bad data, if its kernel has a place for that."""

    def read(self, number: int, position: Position, when: Mask = ()) -> Read:
        return Read(number, position, mask_of(*self.mask, *when) if when else self.mask)

    def fold_variable(self, extent: int, *beside: Index) -> Var:
        """A variable to fold over that neither `beside` nor the mask uses already."""
        taken: set[Var] = set()
        for index in (*beside, *self.mask):
            for var in index.variables:
                taken.update(var.term.variables if isinstance(var, Lookup) else [var])
        candidates = (fold_variable(extent, depth) for depth in count())
        return next(var for var in candidates if var not in taken)

    def nonzero(self, term: Term) -> Term:
        """`term`, with a fault recorded where it is 0."""
        return self._checked(term, apply(DType.I1, lambda _, x: x.equals(0), term))

    def within(self, term: Term, low: int, high: int) -> Term:
        """`term`, with a fault recorded where it is not from `low` to `high`."""
        known = int(term.number) if isinstance(term, Literal) else None
        if known is not None and surely(low <= known) and surely(known <= high):
            return term
        # Only the largest ui64 look negative, and they are out of any range.
        low = greatest(low, 0) if term.dtype.is_unsigned else low
        operands = converted(term, DType.I64), extent_term(low), extent_term(high)
        return self._checked(term, apply(DType.I1, _is_outside, *operands))

    def _checked(self, term: Term, fails: Term) -> Term:
        if self.check is None:
            return term
        return Checked(term.dtype, self.check, term, fails, self.mask)

    def lookup(self, term: Term, extent: int) -> Index:
        """`term` as an index. Negative ones count from the end, and stray ones are clamped."""
        if isinstance(term, Literal):
            known = int(term.number)
            return constant(greatest(least(known + extent if known < 0 else known, extent - 1), 0))

        def in_range(_: Hardware, x: Value, size: Value | int = extent) -> Value:
            if term.dtype.is_unsigned:  # only the largest ui64 look negative
                return select(x < 0, size - 1, x.minimum(size - 1))
            return select(x < 0, x + size, x).maximum(0).minimum(size - 1)

        size = [Count(DType.I64, constant(extent))] if isinstance(extent, Symbolic) else []
        place = apply(DType.I64, in_range, converted(term, DType.I64), *size)
        return Lookup(f"lookup{next(self.serials)}", extent, place).index
