"""Integer polynomials that stand in for an `int`, so that shape code is written once.

- `==` is true only for the same expression, so `n == 1` asks whether `n` is known to be 1.
  Its false proves nothing: the code for that case must be right when `n` is 1 too.
- `<`, `!=` and their relatives, and `if n:`, raise where the symbols' ranges do not decide them.
  Ask with `surely` or `possibly`, or estimate with `typical`.
- Whatever needs a real number, such as `range`, raises an Error.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from numbers import Integral
from operator import and_
from typing import TYPE_CHECKING, cast

from rocfuse.support.errors import Error
from rocfuse.types.extents.atoms import FUNCTIONS, SAMPLES, Symbol

_DEEPEST_PROOF = 8
_MOST_TERMS = 4096
"""Multiplying sums out doubles their terms with every factor."""
_remembered = lru_cache(maxsize=1 << 15)
"""Lowering asks the same of the same few expressions again and again."""

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class Call:
    """One of `FUNCTIONS`, applied to expressions."""

    def __init__(self, function: str, *arguments: int) -> None:
        self.function, self.arguments = function, arguments
        self.key = f"{function}({', '.join(map(repr, arguments))})"
        apply, known = FUNCTIONS[function].apply, FUNCTIONS[function].bounds
        corners = known or [apply(*corner) for corner in product(*map(bounds, arguments))]
        self.least, self.most = min(corners), max(corners)
        self.samples = tuple(map(apply, *map(_samples, arguments)))

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Atom = Symbol | Call
Monomial = tuple[Atom, ...]
Terms = Mapping[Monomial, int]


class NotFixed(Error):
    """Something that must be known when compiling depends on `symbols`."""

    def __init__(
        self, message: str, where: str | None = None, symbols: Iterable[Symbol] = ()
    ) -> None:
        super().__init__(message, where)
        self.symbols = tuple(symbols)


class Undecided(Error):
    """The symbols' ranges do not tell whether `condition` holds."""

    def __init__(self, condition: Condition, complaint: str | None = None) -> None:
        open_question = f"depends on whether {condition}, which the symbols' ranges leave open"
        super().__init__(f"{complaint}, unless {condition}" if complaint else open_question)
        self.condition = condition


@dataclass(frozen=True)
class Condition:
    """Holds where `slack` is at least zero."""

    slack: int

    def __str__(self) -> str:
        terms = terms_of(self.slack)
        lesser = polynomial({monomial: -n for monomial, n in terms.items() if n < 0})
        greater = self.slack + lesser
        return f"{lesser} <= {greater}" if symbols_in(lesser) else f"{greater} >= {lesser}"

    def __bool__(self) -> bool:
        raise Undecided(self)


class Difference:
    """`a != b` of two unlike expressions. `possibly`, which most code asks, needs no proof."""

    __slots__ = ("a", "b")

    def __init__(self, a: int, b: int) -> None:
        self.a, self.b = a, b

    @property
    def is_proved(self) -> bool:
        gap = self.a - self.b
        return surely(gap > 0) or surely(gap < 0)

    def __bool__(self) -> bool:
        if not self.is_proved:
            # No range of a symbol cures this, so it is no Error for a caller to recover from.
            raise TypeError(f"{self.a} may equal {self.b}: ask with surely() or possibly()")
        return True


class Symbolic(_Number):
    """Made by `polynomial` or by arithmetic. Type checkers are told that it is an `int`."""

    terms: Terms
    """The leading term comes first."""

    @cached_property
    def _key(self) -> str:
        return self._spelled(lambda atom: atom.key)

    def __repr__(self) -> str:
        """The text includes the symbols' ranges."""
        return self._key

    def __str__(self) -> str:
        return self._spelled(str)

    def _spelled(self, spell: Callable[[Atom], str]) -> str:
        text = ""
        for monomial, n in self.terms.items():
            factors = [
                *([str(abs(n))] if abs(n) != 1 or not monomial else []),
                *map(spell, monomial),
            ]
            text += (" - " if n < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self._key == other._key

    def __ne__(self, other: object) -> bool:
        if not _is_extent(other):
            return NotImplemented
        return False if self == other else cast(bool, Difference(self, cast(int, other)))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self._key)

    def __index__(self) -> int:
        raise NotFixed(f"needs a fixed number in place of {self}", symbols=symbols_in(self))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for monomial, n in self.terms.items():
            span = [n]
            for atom in monomial:
                span = [x * y for x in (min(span), max(span)) for y in (atom.least, atom.most)]
            low, high = low + min(span), high + max(span)
        return low, high

    @cached_property
    def samples(self) -> tuple[int, ...]:
        products = (
            map(math.prod, zip((n,) * SAMPLES, *(atom.samples for atom in atoms)))
            for atoms, n in self.terms.items()
        )
        return tuple(map(sum, zip(*products)))

    def __add__(self, other: int) -> int:
        return _sum(self, other) if _is_extent(other) else NotImplemented

    def __mul__(self, other: int) -> int:
        return _product(self, other) if _is_extent(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + other * -1

    def __rsub__(self, other: int) -> int:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> int:
        return _quotient(self, divisor) if _is_extent(divisor) else NotImplemented

    def __rfloordiv__(self, number: int) -> int:
        return _quotient(number, self) if _is_extent(number) else NotImplemented

    def __mod__(self, divisor: int) -> int:
        return self - self // divisor * divisor

    def __rmod__(self, number: int) -> int:
        return number - number // self * self

    def __divmod__(self, divisor: int) -> tuple[int, int]:
        return self // divisor, self % divisor

    def __rdivmod__(self, number: int) -> tuple[int, int]:
        return number // self, number % self

    def __ge__(self, other: int) -> bool:
        return _is_at_least_zero(self - other)

    def __gt__(self, other: int) -> bool:
        return _is_at_least_zero(self - other - 1)

    def __le__(self, other: int) -> bool:
        return _is_at_least_zero(other - self)

    def __lt__(self, other: int) -> bool:
        return _is_at_least_zero(other - self - 1)


def _is_extent(x: object) -> bool:
    return isinstance(x, (int, Symbolic, Integral))


@_remembered
def _sum(a: Symbolic, b: int) -> int:
    terms = dict(a.terms)
    for monomial, n in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + n
    return polynomial(terms)


@_remembered
def _product(a: Symbolic, b: int) -> int:
    if len(a.terms) * len(terms_of(b)) > _MOST_TERMS:
        raise Error(f"an extent has more than {_MOST_TERMS} terms; pin some of the shapes")
    terms: dict[Monomial, int] = {}
    for (left, m), (right, n) in product(a.terms.items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
        terms[monomial] = terms.get(monomial, 0) + m * n
    return polynomial(terms)


def polynomial(terms: Terms) -> int:
    """A plain `int` if no symbol is left."""
    kept = sorted(((m, int(n)) for m, n in terms.items() if n), key=_rank, reverse=True)
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    result = Symbolic()
    result.terms = dict(kept)
    return result


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.key for atom in term[0]]


def terms_of(x: int) -> Terms:
    return x.terms if isinstance(x, Symbolic) else {(): int(x)}


def of(atom: Atom) -> int:
    return atom.least if atom.least == atom.most else polynomial({(atom,): 1})


def bounds(x: int) -> tuple[int, int]:
    """The bounds contain the value, but need not be tight."""
    return x.bounds if isinstance(x, Symbolic) else (x, x)


def typical(x: int) -> int:
    """The typical value is only for estimates, and for choices that affect speed alone."""
    return x.samples[0] if isinstance(x, Symbolic) else x


def _samples(x: int) -> tuple[int, ...]:
    return x.samples if isinstance(x, Symbolic) else (x,) * SAMPLES


def symbols_in(*extents: int) -> list[Symbol]:
    """The symbols are sorted by name."""
    found: set[Symbol] = set()
    for x in extents:
        for atom in (a for m in x.terms for a in m) if isinstance(x, Symbolic) else ():
            found.update([atom] if isinstance(atom, Symbol) else symbols_in(*atom.arguments))
    return sorted(found, key=lambda symbol: symbol.key)


def surely(comparison: object) -> bool:
    if isinstance(comparison, Difference):
        return comparison.is_proved
    return not isinstance(comparison, Condition) and bool(comparison)


def possibly(comparison: object) -> bool:
    return isinstance(comparison, (Condition, Difference)) or bool(comparison)


def as_divisor(extent: int) -> int:
    """1 in place of a plain 0. Division takes an expression to be at least 1 anyway."""
    return 1 if extent == 0 else extent


def least(a: int, b: int) -> int:
    return a if surely(a <= b) else b if surely(b <= a) else _either("min", a, b)


def greatest(a: int, b: int) -> int:
    return a if surely(a >= b) else b if surely(b >= a) else _either("max", a, b)


def _either(function: str, *arguments: int) -> int:
    return of(Call(function, *sorted(arguments, key=repr)))


def content(*extents: int) -> int:
    """The largest plain number that is known to divide them all."""
    return math.gcd(*(n for x in extents for n in terms_of(x).values()))


def common_factor(a: int, b: int) -> int:
    """A common divisor. For plain numbers it is the greatest one."""
    if not isinstance(a, Symbolic) and not isinstance(b, Symbolic):
        return math.gcd(a, b)
    for x, other in ((a, b), (b, a)):
        if surely(x >= 0) and possibly(x != 0) and other % x == 0:
            return x
    monomials = (Counter(monomial) for x in (a, b) for monomial in terms_of(x))
    shared = [atom for atom in reduce(and_, monomials).elements() if atom.least >= 0]
    return content(a, b) * math.prod(map(of, shared))


# Division, by what is taken to be at least 1.


@_remembered
def _quotient(number: int, divisor: int) -> int:
    number, divisor = polynomial(terms_of(number)), polynomial(terms_of(divisor))  # not NumPy's
    if surely(divisor < 0):
        return _quotient(-number, -divisor)
    whole, rest = _long_division(number, divisor)
    if rest == 0 or (surely(rest >= 0) and surely(rest < divisor)):
        return whole
    if rest == -1 or (surely(rest < 0) and surely(rest >= -divisor)):
        return whole - 1
    if not isinstance(divisor, Symbolic) and next(iter(terms_of(rest).values())) < 0:
        return whole - (divisor - 1 - rest) // divisor  # so that rounding up has one spelling
    common = content(rest - terms_of(rest).get((), 0), divisor)
    if common > 1:
        return whole + rest // common // (divisor // common)
    match list(terms_of(rest).items()):
        case [((Call(function="div", arguments=(inner, first)),), 1), *others] if not any(
            monomial for monomial, _ in others
        ):
            return whole + (inner + sum(n for _, n in others) * first) // (first * divisor)
    return whole + of(Call("div", rest, divisor))


def _long_division(number: int, divisor: int) -> tuple[int, int]:
    """`whole * divisor + rest`, with as much as possible in `whole`."""
    if not isinstance(divisor, Symbolic):
        terms = terms_of(number).items()
        whole = polynomial({m: n // divisor for m, n in terms if not m or n % divisor == 0})
        return whole, number - whole * divisor
    (lead, scale), whole = next(iter(divisor.terms.items())), 0
    while True:
        steps = (
            polynomial({left: n // scale})
            for monomial, n in terms_of(number).items()
            if n % scale == 0 and (left := without(monomial, lead)) is not None
        )
        if (step := next(steps, 0)) == 0:
            return whole, number
        whole, number = whole + step, number - step * divisor


def without(monomial: Monomial, factors: Iterable[Atom]) -> Monomial | None:
    """Divide out `factors`, or return None if the monomial lacks one."""
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


# Comparison.


@_remembered
def _is_at_least_zero(slack: int) -> bool:
    if _never_negative(slack, _DEEPEST_PROOF):
        return True
    return False if _never_negative(-1 - slack, _DEEPEST_PROOF) else cast(bool, Condition(slack))


@_remembered
def _never_negative(x: int, depth: int) -> bool:
    """True only if that can be proved."""
    if bounds(x)[0] >= 0 or min(_samples(x)) < 0:
        return bounds(x)[0] >= 0
    terms = terms_of(x)
    # With each atom counted from its least value, no term may be negative.
    if max(2 ** sum(a.least != 0 for a in atoms) for atoms in terms) <= _MOST_TERMS:
        shifted = sum(n * math.prod(of(a) + a.least for a in atoms) for atoms, n in terms.items())
        if min(terms_of(shifted).values()) >= 0:
            return True
    calls = (atom for monomial in terms for atom in monomial if isinstance(atom, Call))
    call = max(calls, key=lambda atom: (len(atom.key), atom.key), default=None)
    return call is not None and depth > 0 and _never_negative_without(x, call, depth - 1)


def _never_negative_without(x: int, call: Call, depth: int) -> bool:
    """Puts a bound in the place of `call`."""
    parts = ((without(monomial, [call]), n) for monomial, n in terms_of(x).items())
    scale = polynomial({monomial: n for monomial, n in parts if monomial is not None})
    rest, rises = x - scale * of(call), _never_negative(scale, depth)
    if not rises and not _never_negative(-scale, depth):
        return False
    if call.function in ("min", "max"):
        each = (_never_negative(scale * argument + rest, depth) for argument in call.arguments)
        return all(each) if rises == (call.function == "min") else any(each)
    if call.function != "div" or bounds(call.arguments[1])[0] < 1:
        return False
    number, divisor = call.arguments
    scaled = scale * (number - divisor + 1 if rises else number) + rest * divisor
    return _never_negative(scaled + divisor - 1, depth)
