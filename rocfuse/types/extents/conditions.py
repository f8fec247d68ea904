"""Bounds on several symbols, such as `past + new <= 448`, which no range of one symbol can express.

A condition is kept as its slack, an expression that must be at least zero, and each run checks it.
Proofs about ops never rely on one, so a kernel stays within its buffers even where it is false.
"""

import math
from collections.abc import Iterator, Sequence

from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import Atom, Call, of, surely, symbols_in, terms_of, typical
from rocfuse.types.extents.values import call

_MOST_CHOICES = 3


def follows(slack: int, conditions: Sequence[int]) -> bool:
    """Whether `slack` can be proved to be at least zero, given any one of the conditions."""
    return any(surely(slack >= known) for known in (0, *conditions))


def simplified(x: int, conditions: Sequence[int]) -> int:
    """`x` without each `min` and `max` that the conditions decide."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return of(atom)
        arguments = [simplified(argument, conditions) for argument in atom.arguments]
        for a, b in (arguments, arguments[::-1]) if _is_choice(atom) else ():
            if follows(b - a, conditions):
                return a if atom.function == "min" else b
        return call(atom.function, *arguments)

    if not conditions or not symbols_in(x):
        return x
    return sum(n * math.prod(map(value, atoms)) for atoms, n in terms_of(x).items())


def closing(gap: int, most: int = _MOST_CHOICES) -> list[int] | None:
    """Conditions under which `gap` is zero, as `min(m + n, 9) - m - n` is if `m + n <= 9`."""
    if gap == 0:
        return []
    slack = next((x for x in _choices(gap) if len(symbols_in(x)) > 1), None)
    if slack is None or not most:
        return None
    for side in sorted((slack, -slack), key=typical, reverse=True):
        if (others := closing(simplified(gap, [side]), most - 1)) is not None:
            return [side, *others]
    return None


def _choices(x: int) -> Iterator[int]:
    """The difference of the arguments of each `min` and `max`, from the inside out."""
    for atom in (atom for atoms in terms_of(x) for atom in atoms if isinstance(atom, Call)):
        for argument in atom.arguments:
            yield from _choices(argument)
        if _is_choice(atom):
            yield atom.arguments[0] - atom.arguments[1]


def _is_choice(atom: Call) -> bool:
    return atom.function in ("min", "max")
