"""Making something true of the symbols, by narrowing their ranges or by merging them.

Each function gives values for `substitute`, or None if no such change will do. The symbols named
in `kept` are changed only if the others are not enough.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.symbolic import (
    Call,
    Condition,
    common_factor,
    content,
    of,
    possibly,
    surely,
    symbols_in,
    terms_of,
    typical,
)
from rocfuse.types.extents.values import substitute

Values = dict[str, int]
_Test = Callable[[Values], bool]


def so_that(condition: Condition, kept: Collection[str] = ()) -> Values | None:
    """The widest range of one symbol, or else of several, in which the condition can be proved."""
    slack = condition.slack
    return _narrowed(slack, lambda values: surely(substitute(slack, values) >= 0), kept)


def so_that_equal(a: int, b: int, kept: Collection[str] = ()) -> Values | None:
    """As for two names of one extent, of which `a`'s stays, `2*div(n, 2)` or `min(n, 512)` and `n`.

    What takes a symbol's place is not held to its range.
    """
    shared = 1 if 0 in (a, b) else common_factor(a, b)
    gap = a // shared - b // shared
    gap //= content(gap) or 1

    def closes(values: Values) -> bool:
        return substitute(gap, values) == 0

    latest_first = (*reversed(symbols_in(b)), *reversed(symbols_in(a)))
    if values := _merged(gap, latest_first, kept) or _multiples(gap, closes):
        return values
    values = _narrowed(gap, closes, kept)
    # That two extents agree at one point says nothing of what the model is meant for.
    return values if values and all(map(symbols_in, values.values())) else None


def where_possible(condition: Condition, kept: Collection[str] = ()) -> Values:
    """Trim from each range the values at which the condition fails whatever the others are.

    Typical values move to where it holds.
    """
    slack, values = condition.slack, {}
    usual = {} if typical(slack) >= 0 else so_that(condition, kept) or {}
    for symbol in symbols_in(slack):
        moved = replace(symbol, typical=typical(usual.get(symbol.name, of(symbol))))
        trimmed = moved if symbol.name in kept else _trimmed(moved, slack)
        if trimmed != symbol:
            values[symbol.name] = of(trimmed)
    return values


def _trimmed(symbol: Symbol, slack: int) -> Symbol:
    def may_hold(low: int, high: int) -> bool:
        return possibly(substitute(slack, {symbol.name: of(_between(symbol, low, high))}) >= 0)

    whole = range(symbol.least, symbol.most + 1)
    low = symbol.least + bisect_left(whole, True, key=lambda n: may_hold(symbol.least, n))
    high = symbol.least + bisect_left(whole, True, key=lambda n: not may_hold(n, symbol.most)) - 1
    return _between(symbol, low, high) if low < high else symbol


def with_surplus(condition: Condition, kept: Collection[str] = ()) -> Values | None:
    """For `m >= n`, make `m` the sum of `n` and a new symbol, `m - n`. No shape is lost."""
    slack = condition.slack
    for symbol in symbols_in(slack):
        needed = of(symbol) - slack
        others = symbols_in(needed)
        if others and symbol not in others and symbol.name not in kept and surely(needed >= 0):
            usual = min(max(typical(slack), 1), symbol.most)
            surplus = Symbol(f"{symbol.name} - {_bracketed(needed)}", 0, usual, symbol.most)
            return {symbol.name: needed + of(surplus)}
    return None


def _bracketed(x: int) -> str:
    return f"({x})" if len(terms_of(x)) > 1 else str(x)


def solved_for(symbol: Symbol, gap: int) -> Values | None:
    """The value of the symbol that makes `gap` zero, if that takes no division."""
    gap //= content(gap) or 1
    sign = terms_of(gap).get((symbol,), 0)
    value = of(symbol) - sign * gap
    may_fit = possibly(value >= symbol.least) and possibly(value <= symbol.most)
    is_solved = abs(sign) == 1 and may_fit and symbol not in symbols_in(value)
    return {symbol.name: value} if is_solved else None


def _merged(gap: int, symbols: Sequence[Symbol], kept: Collection[str]) -> Values | None:
    solved = [pair for symbol in symbols for pair in (solved_for(symbol, gap) or {}).items()]
    solved.sort(key=lambda pair: (not surely(pair[1] >= 0), pair[0] in kept))
    return dict(solved[:1]) or None


def _multiples(gap: int, closes: _Test) -> Values | None:
    """A symbol `n` that must be a multiple of 8 becomes 8 times a new one, `n/8`."""
    values: Values = {}
    for symbol in symbols_in(gap):
        factor = math.lcm(*_divisors(gap, symbol))
        low, high = -(-symbol.least // factor), symbol.most // factor
        if factor > 1 and low <= high:
            stem, _, earlier = symbol.name.rpartition("/")
            is_again = stem and earlier.isdecimal()
            name = f"{stem}/{int(earlier) * factor}" if is_again else f"{symbol.name}/{factor}"
            part = replace(symbol, name=name, typical=symbol.typical // factor or 1)
            values[symbol.name] = factor * of(_between(part, low, high))
            if closes(alone := {symbol.name: values[symbol.name]}):
                return alone
    return values if closes(values) else None


def _divisors(x: int, symbol: Symbol) -> Iterator[int]:
    for atom in (atom for monomial in terms_of(x) for atom in monomial):
        if isinstance(atom, Call) and symbol in symbols_in(*atom.arguments):
            is_plain_division = atom.function == "div" and not symbols_in(atom.arguments[1])
            inner = math.lcm(*(n for part in atom.arguments for n in _divisors(part, symbol)))
            yield inner * (atom.arguments[1] if is_plain_division else 1)


def _narrowed(x: int, is_good: _Test, kept: Collection[str]) -> Values | None:
    """The typical values stay in range if they can."""
    symbols = symbols_in(x)
    for free in ([s for s in symbols if s.name not in kept], symbols):
        for symbol in free:
            if values := _widest(symbol, symbol.typical, is_good, {}):
                return values
        if values := _narrowed_together(free, is_good):
            return values
        for symbol in free:
            for start in (symbol.most, min(symbol.least + 1, symbol.most), symbol.least):
                if values := _widest(symbol, start, is_good, {}):
                    return values
    return None


def _narrowed_together(symbols: Sequence[Symbol], is_good: _Test) -> Values | None:
    """For a bound like `m + n <= 1024`, grow all from their typical values, then each in turn."""

    def grown(by: int) -> Values:
        return {s.name: of(_between(s, s.typical, min(s.typical + by, s.most))) for s in symbols}

    if not is_good(grown(0)):
        return None
    values = grown(bisect_left(range(LARGEST), True, key=lambda n: not is_good(grown(n))) - 1)
    for symbol in symbols:
        values = _widest(symbol, symbol.typical, is_good, values) or values
    return {s.name: values[s.name] for s in symbols if possibly(values[s.name] != of(s))}


def _widest(symbol: Symbol, start: int, is_good: _Test, others: Values) -> Values | None:
    """`others`, and the range of `symbol` that grows from `start`."""

    def within(low: int, high: int) -> Values:
        return others | {symbol.name: of(_between(symbol, low, high))}

    if not is_good(within(start, start)):
        return None
    lows, highs = range(symbol.least, start + 1), range(start, symbol.most + 1)

    def lowest(high: int) -> int:
        return lows[bisect_left(lows, True, key=lambda n: is_good(within(n, high)))]

    def highest(low: int) -> int:
        return start + bisect_left(highs, True, key=lambda n: not is_good(within(low, n))) - 1

    low = lowest(start)
    high = highest(low)
    # One end can hold the other back: of a divisor, more is proved if it cannot be 0.
    if low < start and (other := highest(start)) > high and other - lowest(other) > high - low:
        return within(lowest(other), other)
    return within(low, high)


def _between(symbol: Symbol, low: int, high: int) -> Symbol:
    return replace(symbol, least=low, typical=min(max(symbol.typical, low), high), most=high)
