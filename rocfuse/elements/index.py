"""Index expressions: sums of variables and of divisions of other sums, kept simplified.

Division rounds down. Every expression knows its bounds, which is what removes most divisions
(`(8*t + v) // 256` is `t // 32` when `v < 8`) and tells when 32 bits are enough.

Factors, divisors and bounds may be symbolic. A variable's extent and a divisor are then taken to be
at least 1, since no code runs over an empty range.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, wraps
from hashlib import blake2b
from typing import Any, TypeVar, cast

from rocfuse.support.traversal import bottom_up
from rocfuse.types.extents.symbolic import (
    Symbolic,
    common_factor,
    content,
    greatest,
    least,
    possibly,
    surely,
    symbols_in,
    typical,
)

Function = TypeVar("Function", bound=Callable[..., Any])


def _remembered(function: Function) -> Function:
    """Cache `function`, since unrolled code divides the same few expressions again and again."""
    cached = lru_cache(maxsize=1 << 14)(function)

    @wraps(function)
    def call(*arguments: Index | int) -> Any:
        used = (v for x in arguments if isinstance(x, Index) for v in x.variables)
        # A subclass of Var holds more than equality sees: a Lookup's term is its kernel's own.
        return (cached if all(type(v) is Var for v in used) else function)(*arguments)

    return cast(Function, call)


def _digest(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=16).digest()


class _Structural:
    """Expressions are equal when built alike. Comparing digests is quick at any depth."""

    low: int
    high: int
    variables: frozenset[Var]
    digest: bytes

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Structural):
            return self.digest == other.digest
        if isinstance(other, int | Symbolic):
            raise TypeError(f"{self} is no number: compare its bounds, or with constant({other})")
        return False

    def __hash__(self) -> int:
        return hash(self.digest)


class Var(_Structural):
    """An integer in `range(extent)`."""

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.low, self.high = 0, 0 if extent == 0 else extent - 1
        self.digest = _digest("var", name, extent)
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return self.name

    @property
    def index(self) -> Index:
        return Index({self: 1})


class DivMod(_Structural):
    """`of // divisor % modulus`, where `of` is never negative. No modulus: a bare quotient."""

    def __init__(self, of: Index, divisor: int, modulus: int | None) -> None:
        self.of, self.divisor, self.modulus = of, divisor, modulus
        self.low = of.low // divisor if modulus is None else 0
        self.high = of.high // divisor if modulus is None else modulus - 1
        self.variables = of.variables
        self.digest = _digest("digit", of.digest, divisor, modulus)

    def __repr__(self) -> str:
        quotient = f"({self.of})" + ("" if self.divisor == 1 else f"//{self.divisor}")
        return f"({quotient})" if self.modulus is None else f"({quotient}%{self.modulus})"

    def over(self, of: Index) -> Index:
        return of // self.divisor if self.modulus is None else of // self.divisor % self.modulus


class Ramp(_Structural):
    """`max(of, 0)`, from which clamping and reflection are made."""

    def __init__(self, of: Index) -> None:
        self.of = of
        self.low, self.high = 0, greatest(of.high, 0)
        self.variables = of.variables
        self.digest = _digest("ramp", of.digest)

    def __repr__(self) -> str:
        return f"max({self.of}, 0)"

    def over(self, of: Index) -> Index:
        return of.at_least(0)


Atom = Var | DivMod | Ramp


class Index(_Structural):
    """`constant + sum(factor * atom)`."""

    def __init__(self, factors: Mapping[Atom, int] | None = None, constant: int = 0) -> None:
        self.factors: dict[Atom, int] = {}
        for atom, factor in sorted((factors or {}).items(), key=lambda item: item[0].digest):
            if atom.low == atom.high:
                constant += factor * atom.low
            elif possibly(factor != 0):
                self.factors[atom] = factor
        self.constant = constant

    # Most expressions are steps on the way to another, and are never asked for these.

    @cached_property
    def digest(self) -> bytes:  # type: ignore[override]
        return _digest(self.constant, *((atom.digest, n) for atom, n in self.factors.items()))

    @cached_property
    def variables(self) -> frozenset[Var]:  # type: ignore[override]
        return frozenset().union(*(atom.variables for atom in self.factors))

    @cached_property
    def _bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, factor in self.factors.items():
            ends = _scaled_bounds(atom, factor)
            low, high = low + ends[0], high + ends[1]
        return low, high

    @property
    def low(self) -> int:  # type: ignore[override]
        return self._bounds[0]

    @property
    def high(self) -> int:  # type: ignore[override]
        return self._bounds[1]

    def __repr__(self) -> str:
        parts = [f"{atom}" if n == 1 else f"{n}*{atom}" for atom, n in self.factors.items()]
        offset = [str(self.constant)] * possibly(self.constant != 0)
        return " + ".join(sorted(parts) + offset) or "0"

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return self if other == 0 else Index(self.factors, self.constant + other)
        return total([self, other])

    __radd__ = __add__

    def __mul__(self, scale: int) -> Index:
        if scale == 1:
            return self
        return Index({atom: n * scale for atom, n in self.factors.items()}, self.constant * scale)

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    @_remembered
    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if not rest.factors:
            return whole + rest.constant // divisor
        if surely(rest.high < divisor):
            return whole
        if (step := rest._carry_free_step(divisor)) is not None:
            return whole + rest._split(step)[0] // (divisor // step)
        match rest.atom:
            case DivMod(modulus=None) as div_mod:
                return whole + div_mod.of // (div_mod.divisor * divisor)
            case DivMod(of=of, divisor=inner, modulus=n) if n is not None and n % divisor == 0:
                return whole + of // (inner * divisor) % (n // divisor)
        return whole + Index({DivMod(rest, divisor, None): 1})

    @_remembered
    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if not rest.factors:
            return Index(constant=rest.constant % modulus)
        if surely(rest.high < modulus):
            return rest
        if (step := rest._carry_free_step(modulus)) is not None:
            coarse, fine = rest._split(step)
            return coarse % (modulus // step) * step + fine
        match rest.atom:
            case DivMod() as div_mod if div_mod.modulus is None or div_mod.modulus % modulus == 0:
                return Index({DivMod(div_mod.of, div_mod.divisor, modulus): 1})
        return Index({DivMod(rest, 1, modulus): 1})

    def at_least(self, bound: int) -> Index:
        if surely(self.low >= bound):
            return self
        if not self.factors:
            return Index(constant=greatest(self.constant, bound))
        return Index({Ramp(self - bound): 1} if possibly(self.high > bound) else {}, bound)

    def at_most(self, bound: int) -> Index:
        return (self * -1).at_least(-bound) * -1

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is no more than that."""
        if self.constant == 0 and list(self.factors.values()) == [1]:
            return next(iter(self.factors))
        return None

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 for the constant zero."""
        return content(self.constant, *self.factors.values())

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves the value, or None if that varies."""
        if any(var in atom.variables for atom in self.factors if atom != var):
            return None
        return self.factors.get(var, 0)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        def replace(atom: Atom, inner: Index) -> Index:
            return values[atom] if isinstance(atom, Var) else atom.over(inner)

        return self.rewrite(frozenset(values), replace)

    def rewrite(self, affected: frozenset[Var], replace: Callable[[Atom, Index], Index]) -> Index:
        """Rebuild each atom that uses an `affected` variable, given its rebuilt operand."""

        def operands(index: Index) -> list[Index]:
            return [
                atom.of
                for atom in index.factors
                if not isinstance(atom, Var) and not affected.isdisjoint(atom.variables)
            ]

        if affected.isdisjoint(self.variables):
            return self
        done: dict[Index, Index] = {}
        for index in bottom_up([self], operands):
            parts = [Index(constant=index.constant)]
            for atom, factor in index.factors.items():
                if affected.isdisjoint(atom.variables):
                    parts.append(Index({atom: factor}))
                else:
                    inner = ZERO if isinstance(atom, Var) else done[atom.of]
                    parts.append(replace(atom, inner) * factor)
            done[index] = total(parts)
        return done[self]

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Split as `whole * divisor + rest`, with the least `rest` that is never negative."""
        whole = {atom: n // divisor for atom, n in self.factors.items() if n % divisor == 0}
        left = {atom: n for atom, n in self.factors.items() if possibly(n % divisor != 0)}
        rest = Index(left, self.constant)
        carried = rest.low // divisor
        if isinstance(divisor, Symbolic) and symbols_in(carried) and surely(rest.low >= 0):
            # Each offset of unrolled code would be one more quotient for the host to pass.
            carried = carried if rest.low % divisor == 0 else 0
        return Index(whole, carried), rest - carried * divisor

    def _carry_free_step(self, divisor: int) -> int | None:
        """A factor of `divisor` such that the terms finer than it never add up to it."""
        steps = {common_factor(n, divisor) for n in self.factors.values()} - {1}
        largest_first = sorted(steps, key=lambda step: (typical(step), repr(step)), reverse=True)
        return next((s for s in largest_first if surely(self._split(s)[1].high < s)), None)


def _scaled_bounds(atom: Atom, factor: int) -> tuple[int, int]:
    ends = factor * atom.low, factor * atom.high
    if isinstance(factor, Symbolic) and possibly(factor < 0) and possibly(factor > 0):
        return least(*ends), greatest(*ends)
    return ends if surely(factor >= 0) else (ends[1], ends[0])


ZERO = Index()


def constant(number: int) -> Index:
    return Index(constant=number)


@_remembered
def exclusive_or(a: Index, b: Index, size: int) -> Index:
    """`a ^ (b % size)`, where `size` is a power of two."""
    weights = (1 << bit for bit in range(size.bit_length() - 1))
    return total([a // size * size, *((a // w + b // w) % 2 * w for w in weights)])


def lesser(a: Index, b: Index) -> Index:
    if not b.factors:
        return a.at_most(b.constant)
    return a - (a - b).at_least(0)


def total(parts: Iterable[Index]) -> Index:
    """The sum, with `x // n * n + x % n` and the like joined again."""
    factors: dict[Atom, int] = {}
    offset = 0
    pending = list(parts)
    while pending:
        for part in pending:
            offset += part.constant
            for atom, factor in part.factors.items():
                factors[atom] = factors.get(atom, 0) + factor
        pending = _take_neighbours(factors)
    return Index(factors, offset)


def _take_neighbours(factors: dict[Atom, int]) -> list[Index]:
    """Remove one pair such as `x % 4` and `4 * (x // 4)`, and return what it adds up to."""
    div_mods = [
        atom for atom, n in factors.items() if isinstance(atom, DivMod) and possibly(n != 0)
    ]
    for low in div_mods:
        for high in div_mods:
            if (
                low.modulus is not None
                and high.of == low.of
                and high.divisor == low.divisor * low.modulus
                and factors[high] == factors[low] * low.modulus
            ):
                joined = low.of // low.divisor
                del factors[high]
                if high.modulus is not None:
                    joined %= low.modulus * high.modulus
                return [joined * factors.pop(low)]
    return []


Mask = tuple[Index, ...]
"""A mask holds where all its expressions are at least zero."""


def mask_of(*conditions: Index) -> Mask:
    """A mask in canonical form, without the conditions that always hold."""
    return tuple(sorted({c for c in conditions if possibly(c.low < 0)}, key=lambda c: c.digest))


def within(index: Index, extent: int) -> Mask:
    return mask_of(index, extent - 1 - index)


def never_holds(mask: Mask) -> bool:
    return any(surely(condition.high < 0) for condition in mask)
