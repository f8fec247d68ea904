"""Bounds on an expression that hold at every value of some symbols, in terms of the others."""

import math
from collections.abc import Container

from rocfuse.types.extents.atoms import Symbol
from rocfuse.types.extents.symbolic import (
    Atom,
    Monomial,
    bounds,
    greatest,
    of,
    polynomial,
    surely,
    symbols_in,
    terms_of,
)
from rocfuse.types.extents.values import call


def mentions(x: int, names: Container[str]) -> bool:
    return bool(names) and any(symbol.name in names for symbol in symbols_in(x))


def at_most(x: int, names: Container[str]) -> int:
    """An expression without these symbols that `x` never exceeds."""
    if not mentions(x, names):
        return x
    return sum(_term_at_most(atoms, n, names) for atoms, n in terms_of(x).items())


def at_least(x: int, names: Container[str]) -> int:
    return -at_most(-x, names)


def _term_at_most(atoms: Monomial, factor: int, names: Container[str]) -> int:
    term = polynomial({atoms: factor})
    if not mentions(term, names):
        return term
    if len(atoms) > 1 and any(atom.least < 0 for atom in atoms):
        return bounds(term)[1]
    return factor * math.prod(_extreme(atom, factor > 0, names) for atom in atoms)


def _extreme(atom: Atom, is_upper: bool, names: Container[str]) -> int:
    if not mentions(of(atom), names):
        return of(atom)
    plain = atom.most if is_upper else atom.least
    if isinstance(atom, Symbol) or atom.function == "reciprocal":
        return plain
    same, opposite = (at_most, at_least) if is_upper else (at_least, at_most)
    arguments = [same(x, names) for x in atom.arguments]
    if atom.function == "div" and mentions(atom.arguments[1], names):
        if not surely(atom.arguments[0] >= 0):
            return plain
        arguments[1] = opposite(atom.arguments[1], names)
    found = call(atom.function, *arguments)
    return found if is_upper else greatest(found, plain)
