"""The open extents of a model's inputs, and what a front end has had to assume of them."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from rocfuse.dialects.ops.rules import Unbroadcastable, Unequal
from rocfuse.frontends.conditions import Unchecked, relying_on
from rocfuse.support.errors import Error
from rocfuse.types.extents.assumptions import (
    Values,
    so_that,
    so_that_equal,
    solved_for,
    where_possible,
    with_surplus,
)
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.conditions import closing, follows, simplified
from rocfuse.types.extents.symbolic import Condition, Undecided, bounds, of, possibly, symbols_in
from rocfuse.types.extents.values import substitute

Ranges = Mapping[str, Symbol]
"""The ranges that the user gave, by name."""

_TYPICAL_BATCH, TYPICAL_EXTENT = 1, 128
_MOST_ASSUMPTIONS = 1000

T = TypeVar("T")


class _StartAgain(Exception):
    """What has been built so far has the symbols as they were."""


class Unproved(Exception):
    """Ends a trial, which would have had to assume something to avoid `error`."""

    def __init__(self, error: Undecided | Unequal) -> None:
        self.error = error


def unnamed(input_name: str, axis: int) -> str:
    """The name of an extent that the model gives none."""
    return f"{input_name}.{axis}"


class Symbols:
    def __init__(self, given: Ranges, suffix: str = "") -> None:
        self._given, self._suffix = given, suffix
        self._extents: dict[str, int] = {}
        """What each name has come to stand for."""
        self._read: set[str] = set()
        """The names that stand for a value that is read back, and not for an input's extent."""
        self._kept = set(given)
        """These are narrowed only if the others are not enough."""
        self._adopted: set[str] = set()
        """The names in use, here or in any branch or loop body."""
        self._broadcast: dict[str, None] = {}
        """The names that could have been 1 when a broadcast merged them."""
        self._is_trial = False
        self.conditions: tuple[int, ...] = ()
        """Expressions of several symbols, which each run must find to be at least zero."""

    def nested(self, number: int) -> "Symbols":
        """The symbols of a branch or a loop body. What is assumed of them changes none of these.

        Those that it adds or narrows are its own, and their names end with its number.
        """
        suffix = f"{self._suffix}.{number}" if self._suffix else f"@{number}"
        outer = {symbol.name: of(symbol) for symbol in symbols_in(*self._extents.values())}
        inner = Symbols(
            {name: x for name, x in self._given.items() if name not in self._extents}, suffix
        )
        inner._extents, inner._adopted = outer, self._adopted
        inner._read = {symbol.name for symbol in self._data_symbols()}
        inner._kept |= {*self._kept, *(name + suffix for name in self._kept)}
        return inner

    def _own(self, symbol: Symbol) -> Symbol:
        """The same under a name that no other function has."""
        return replace(symbol, name=symbol.name.removesuffix(self._suffix) + self._suffix)

    def extent(self, name: str, axis: int) -> int:
        return self.adopt(Symbol(name, 0, TYPICAL_EXTENT if axis else _TYPICAL_BATCH, LARGEST))

    def define(self, name: str, extent: int) -> int:
        """What stands for a name that spells out `extent`. A pinned shape has the last word."""
        self._adopted.add(name)
        return self._extents.setdefault(name, extent)

    def adopt(self, symbol: Symbol) -> int:
        """What stands for a symbol that comes with a range, which a given one must lie within."""
        given = self._given.get(symbol.name, symbol)
        if given.least < symbol.least or given.most > symbol.most:
            own = f"the model has the symbol '{symbol.name}' from {symbol.least} to {symbol.most}"
            raise Error(f"{own}, not {_range(given)}")
        self._adopted.add(symbol.name)
        return self._extents.setdefault(symbol.name, of(given))

    def from_data(self, symbol: Symbol) -> int:
        """`adopt`, for a value that is read back. Its name keeps clear of the inputs'."""
        symbol = self._own(symbol)
        while symbol.name in self._extents and symbol.name not in self._read:
            symbol = replace(symbol, name=f"{symbol.name}'")
        self._read.add(symbol.name)
        return self.adopt(symbol)

    def depends_on_data(self, extent: int) -> bool:
        return any(symbol in self._data_symbols() for symbol in symbols_in(extent))

    def pin(self, name: str, *extents: int) -> None:
        """Exporters give unrelated extents one name, so a name with several values stays open."""
        given = self._given.get(name)
        for extent in extents:
            if given and not given.least <= extent <= given.most:
                raise Error(f"a shape makes the symbol '{name}' {extent}, outside {_range(given)}")
        if len(extents) == 1:
            [self._extents[name]] = extents
        elif given:
            self.adopt(given)

    def require_all_known(self) -> None:
        """Call this once every input has been declared, and every value read back."""
        for name in self._given:
            if name not in self._extents and name not in self._adopted:
                known = ", ".join(f"'{other}'" for other in self._extents) or "none"
                raise Error(f"the model's inputs have no symbol '{name}'; they have {known}")

    def broadcast_names(self) -> dict[str, int]:
        """The inputs' names that broadcasts have merged, and what they stand for."""
        return {name: self._extents[name] for name in self._broadcast if name not in self._read}

    def trial(self, extents: Mapping[str, int]) -> "Symbols":
        """A copy in which some names stand for other extents, and which assumes nothing more."""
        other = copy.copy(self)
        other._read = set(self._read)
        other._extents, other._is_trial = {**self._extents, **extents}, True
        return other

    def settle(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it has nothing more to `assume`."""
        for _ in range(_MOST_ASSUMPTIONS):
            with suppress(_StartAgain), relying_on(self.conditions):
                return attempt()
        raise Error(f"the model needs more than {_MOST_ASSUMPTIONS} assumptions about its symbols")

    def assume(self, error: Error) -> Error:
        """Starts the attempt again if other symbols avoid `error`, or else gives what to report."""
        if self._is_trial and isinstance(error, Undecided | Unequal):
            raise Unproved(error)
        if slacks := self._conditions_for(error):
            self._check_in_runs(slacks[0])
            raise _StartAgain
        if isinstance(error, Undecided):
            values = self._with_surplus(error) or so_that(error.condition, self._kept) or {}
            # That it can be proved at one point says nothing of what the model is meant for.
            if not all(map(symbols_in, values.values())):
                values = {}
        elif isinstance(error, Unequal):
            values = self._making_one(error) or self._solved_for_data(error.a - error.b)
            values = values or so_that_equal(error.a, error.b, self._kept) or {}
            values = values or self._without_clamp(error.a - error.b)
        else:
            return error
        if not values:
            return Error(f"{error.message}; pin the shapes that this depends on", error.where)
        values = self._renamed(values)
        extents = {name: substitute(x, values) for name, x in self._extents.items()}
        read = {x.name for x in self._data_symbols()}
        if any(x.name in read for x in self._input_symbols(extents)):
            return Error(f"{error.message}, and that depends on the data", error.where)
        for name, given in self._given.items():
            if name not in extents:
                continue
            low, high = bounds(extent := extents[name])
            is_sum = len(symbols_in(extent)) > 1 and low <= given.least and given.most <= high
            is_changed = possibly(extent != self._extents[name])
            if is_changed and not is_sum and (low, high) != bounds(of(given)):
                needed = f"the symbol '{name}' would have to be from {low} to {high}"
                return Error(f"{error.message}: {needed}, not {_range(given)}", error.where)
        if isinstance(error, Unbroadcastable):
            met = [x for x in (error.a, error.b) if bounds(x)[0] <= 1 <= bounds(x)[1]]
            self._broadcast |= {name: None for name, x in self._extents.items() if x in met}
        self._substitute(values)
        raise _StartAgain

    def _renamed(self, values: Values) -> Values:
        new = {*symbols_in(*values.values())} - {*symbols_in(*self._extents.values())}
        own = {symbol.name: of(self._own(symbol)) for symbol in new}
        return {name: substitute(x, own) for name, x in values.items()}

    def _substitute(self, values: Values) -> None:
        slacks = dict.fromkeys(substitute(x, values) for x in self.conditions)
        self.conditions = tuple(x for x in slacks if possibly(x < 0))
        self._extents = {
            name: simplified(substitute(x, values), self.conditions)
            for name, x in self._extents.items()
        }

    def _conditions_for(self, error: Error) -> list[int]:
        """The new conditions that would avoid `error`. One symbol is given a range instead."""
        slacks = [error.condition.slack] if isinstance(error, Unchecked) else []
        if isinstance(error, Unequal):
            slacks = closing(error.a - error.b) or []
        return [x for x in slacks if len(symbols_in(x)) > 1 and not follows(x, self.conditions)]

    def _check_in_runs(self, slack: int) -> None:
        self.conditions = (*(x for x in self.conditions if not follows(x, [slack])), slack)
        self._substitute(self._renamed(where_possible(Condition(slack), self._kept)))

    def _with_surplus(self, error: Undecided) -> Values | None:
        is_read = self.depends_on_data(error.condition.slack)
        return None if is_read else with_surplus(error.condition, self._kept)

    def _without_clamp(self, gap: int) -> Values:
        """Ranges that prove a condition, if a `min` or `max` that it decides hides the equation."""
        deciding = (x for x in self.conditions if possibly(simplified(gap, [x]) != gap))
        found = (so_that(Condition(x), self._kept) or {} for x in deciding)
        return next((x for x in found if x and all(map(symbols_in, x.values()))), {})

    def _making_one(self, error: Unequal) -> Values:
        """An extent such as the min(n, 1) of `x[:1]` broadcasts, once it cannot be 0."""
        for extent in (error.a, error.b) if isinstance(error, Unbroadcastable) else ():
            values = so_that(Condition(extent - 1), self._kept) if bounds(extent) == (0, 1) else {}
            if values and all(map(symbols_in, values.values())):
                return values
        return {}

    def _solved_for_data(self, gap: int) -> Values:
        """The value that is read last gives way, and its read-back then checks the equation."""
        latest = [x for x in self._data_symbols() if x in symbols_in(gap)][-1:]
        is_free = latest and latest[0].name not in self._given
        return (solved_for(latest[0], gap) if is_free else None) or {}

    def _input_symbols(self, extents: Mapping[str, int]) -> list[Symbol]:
        return symbols_in(*(x for name, x in extents.items() if name not in self._read))

    def _data_symbols(self) -> list[Symbol]:
        """They come in the order in which they are read."""
        inputs = self._input_symbols(self._extents)
        found = (x for extent in self._extents.values() for x in symbols_in(extent))
        return [x for x in dict.fromkeys(found) if x not in inputs]


def _range(given: Symbol) -> str:
    return f"the given {given.least} to {given.most}"
