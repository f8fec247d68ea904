"""The values of its symbols at which a variant is timed, checked, and held to a workspace."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from rocfuse.storage.scopes import Scope
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.atoms import LARGEST, Symbol
from rocfuse.types.extents.values import Values, substitute

_MIB = 2**20
_CHECKED_BYTES, _TIMED_BYTES, _MOST_BYTES = 4 * _MIB, 64 * _MIB, 1024 * _MIB
"""Limits on the tensors that grow with the symbols. The reference needs many times as much."""
_RAGGED = ((2, 43), (3, 139))
"""Pairs of a short and a long extent. The first spans a tile or two, and the second several."""
_LONG = 16
_VECTOR = 8
"""Guards ask for multiples of this, or of a factor of it."""
_GROWTHS = [2 ** (step / 4) for step in range(-32, 33)] + [4.0**n for n in range(-15, 16)]


class Shapes:
    def __init__(
        self,
        scope: Scope,
        symbols: Sequence[Symbol],
        results: Sequence[TensorType],
        others: Sequence[TensorType],
    ) -> None:
        """`symbols` are the kernel's own, and `others` what its reference holds beside results."""
        whole = {symbol.name: symbol for symbol in scope.symbols}
        self._symbols = whole | {symbol.name: symbol for symbol in symbols}
        self._places = [
            (scope.slacks(x.guard), list(map(scope.slacks, x.earlier))) for x in scope.places
        ]
        self._results = [tensor.size for tensor in results]
        self._bytes = sum(tensor.bytes for tensor in (*results, *others) if tensor.symbols)
        self._typical = {name: symbol.typical for name, symbol in self._symbols.items()}
        usual = self._typical | {name: symbol.typical for name, symbol in whole.items()}
        self._usual_bytes = min(max(_TIMED_BYTES, substitute(self._bytes, usual)), _MOST_BYTES)

    def is_picked(self) -> bool:
        """This is false for a last resort, which runs only when tensors outgrow 32 bits."""
        return self._nearest(self._typical, self._pick_misses) is not None

    def is_large(self, values: Values) -> bool:
        return substitute(self._bytes, values) > self._usual_bytes

    def timed(self) -> Values | None:
        """Find values near the typical ones that pick the variant, or None if all are huge."""
        for most in (self._usual_bytes, min(4 * self._usual_bytes, _MOST_BYTES), _MOST_BYTES):
            if (found := self._nearest(self._typical, self._pick_misses, most)) is not None:
                return found
        return None

    def checked(self, timed: Values) -> list[Values]:
        """Pick the least shape and small ragged ones. An earlier variant may take them."""
        least = self._least()
        most = max(_CHECKED_BYTES, 4 * substitute(self._bytes, least))
        long = [name for name, n in timed.items() if n >= min(_LONG, max(timed.values()))]
        wishes = [least]
        for few, many in _RAGGED:
            # Long extents differ, so that one cannot pass for another.
            extents = {name: many + _LONG * number for number, name in enumerate(long)}
            wishes.append({name: n - 1 + extents.get(name, few) for name, n in least.items()})
        found = (self._nearest(self._clipped(wish), self._guard_misses, most) for wish in wishes)
        distinct = {tuple(values.items()): values for values in found if values is not None}
        return [values for values in distinct.values() if values != timed]

    def extremes(self, timed: Values) -> list[Values]:
        """Find how far the guard lets the symbols go, to within a factor of two.

        Each goes alone, all go together, and all but one: partial sums are largest with a short K.
        """
        starts = filter(None, (timed, self._nearest(self._least(), self._guard_misses)))
        all_but_one = (tuple(x for x in self._symbols if x != kept) for kept in self._symbols)
        directions, ends = dict.fromkeys([*self._directions(), *all_but_one]), []
        for start in starts:
            for names in filter(None, directions):
                grown = ({x: start[x] << n for x in names} for n in range(LARGEST.bit_length() + 1))
                ray = (self._clipped({**start, **values}) for values in grown)
                ends.append([*takewhile(lambda values: not self._guard_misses(values), ray)][-1])
        return ends

    def _least(self) -> Values:
        return self._clipped(dict.fromkeys(self._symbols, 1))

    def _clipped(self, values: Values) -> Values:
        return {x: min(max(values[x], s.least), s.most) for x, s in self._symbols.items()}

    def _directions(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys([*((name,) for name in self._symbols), tuple(self._symbols)]))

    def _is_empty(self, values: Values) -> bool:
        return not any(substitute(size, values) for size in self._results)

    def _guard_misses(self, values: Values) -> int:
        """Count the conditions that keep the variant from applying."""
        return self._is_empty(values) + min(_broken(own, values) for own, _ in self._places)

    def _pick_misses(self, values: Values) -> int:
        """Count the obstacles to this variant being picked, including earlier ones that apply."""
        return self._is_empty(values) + min(
            _broken(own, values) + sum(not _broken(guard, values) for guard in earlier)
            for own, earlier in self._places
        )

    def _nearest(
        self, values: Values, obstacles: Callable[[Values], int], most_bytes: int | None = None
    ) -> Values | None:
        """Takes the shortest step that removes an obstacle, until none is left."""

        def count(there: Values) -> int:
            is_over = most_bytes is not None and substitute(self._bytes, there) > most_bytes
            return obstacles(there) + is_over

        while left := count(values):
            if (step := next((x for x in self._around(values) if count(x) < left), None)) is None:
                return None
            values = step
        return values

    def _around(self, here: Values) -> list[Values]:
        """List the nearest first. A tie goes to the smaller, which does not begin another tile."""

        def distance(there: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
            return sum(abs(a - b) / (b + 1) for a, b in zip(there, here.values())), there

        steps = {tuple(self._clipped({**here, **step}).values()) for step in self._steps(here)}
        return [dict(zip(here, there)) for there in sorted(steps, key=distance)]

    def _steps(self, here: Values) -> Iterator[Values]:
        for name, symbol in self._symbols.items():
            for middle in (here[name], symbol.least, symbol.most):
                yield from ({name: middle + offset} for offset in range(-_VECTOR, _VECTOR + 1))
        for names in self._directions():
            for growth in _GROWTHS:
                scaled = {name: max(1, round(max(here[name], 1) * growth)) for name in names}
                yield scaled
                # Growing or shrinking must not have to change which extents are aligned.
                long = {x: n for x, n in scaled.items() if n >= _VECTOR}
                yield scaled | {x: n - n % _VECTOR + here[x] % _VECTOR for x, n in long.items()}


def _broken(guard: Sequence[int], values: Values) -> int:
    return sum(substitute(slack, values) < 0 for slack in guard)
