"""Giving symbols values, or other expressions."""

import math
from collections.abc import Mapping

from rocfuse.types.extents.atoms import FUNCTIONS, Symbol
from rocfuse.types.extents.symbolic import Atom, Call, Symbolic, greatest, least, of

Values = Mapping[str, int]
"""What each symbol, by name, is replaced by."""


def call(function: str, *arguments: int) -> int:
    """Apply one of `FUNCTIONS`, and simplify."""
    if not any(isinstance(x, Symbolic) for x in arguments):
        return FUNCTIONS[function].apply(*arguments)
    if function == "div":
        number, divisor = arguments
        return number // (divisor if isinstance(divisor, Symbolic) else max(divisor, 1))
    if function in ("min", "max"):
        return (least if function == "min" else greatest)(*arguments)
    return of(Call(function, *arguments))


def substitute(x: int, values: Values) -> int:
    """Replace symbols by name. The result is a plain `int` if every symbol gets one."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else of(atom)
        return call(atom.function, *(substitute(argument, values) for argument in atom.arguments))

    if not isinstance(x, Symbolic):
        return x
    return sum(n * math.prod(map(value, monomial)) for monomial, n in x.terms.items())
