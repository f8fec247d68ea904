"""The part of each buffer that each workgroup can touch, from the index expressions of accesses."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from rocfuse.elements.index import Atom, DivMod, Index, Var
from rocfuse.support.traversal import bottom_up
from rocfuse.types.datatypes import Array
from rocfuse.types.extents.symbolic import symbols_in

Range = tuple[Array, Array]
"""For each workgroup, the least and the greatest value."""


class Reach:
    """It ignores masks, so it can say that a workgroup touches too much, but never too little."""

    def __init__(self) -> None:
        self.workgroup: Var | None = None
        self._accesses: dict[Hashable, list[tuple[Index, int]]] = defaultdict(list)
        self._meanings: dict[Atom, Index] = {}
        self._ranges: dict[Atom, Range | None] = {}

    def note_access(self, buffer: Hashable, start: Index, count: int) -> None:
        self._accesses[buffer].append((start, count))

    def note_meaning(self, name: Index, meaning: Index) -> None:
        """The variable `name` is equal to `meaning` wherever that is in its range."""
        self._meanings.update(dict.fromkeys(name.variables, meaning))

    def of(self, buffer: Hashable, size: int, grid: int) -> Range | None:
        """Where each workgroup's elements start and end. None if that depends on symbols."""
        starts, ends = np.full(grid, size), np.zeros(grid, np.int64)
        for start, count in dict.fromkeys(self._accesses[buffer]):
            for atom in bottom_up(start.factors, self._operands):
                if atom not in self._ranges:
                    self._ranges[atom] = self._range_of(atom, grid)
            if (own := self._sum(start, grid)) is None:
                return None
            starts, ends = np.minimum(starts, own[0]), np.maximum(ends, own[1] + count)
        return starts.clip(0, size), ends.clip(0, size)

    def _operands(self, atom: Atom) -> list[Atom]:
        inner = self._meanings.get(atom) if isinstance(atom, Var) else atom.of
        return [] if inner is None or atom in self._ranges else list(inner.factors)

    def _sum(self, index: Index, grid: int) -> Range | None:
        if symbols_in(index.constant, *index.factors.values()):
            return None
        low = high = np.full(grid, index.constant)
        for atom, factor in index.factors.items():
            if (own := self._ranges[atom]) is None:
                return None
            least, most = own if factor > 0 else own[::-1]
            low, high = low + least * factor, high + most * factor
        return low, high

    def _range_of(self, atom: Atom, grid: int) -> Range | None:
        if symbols_in(atom.high) or atom.high >= 2**40:
            return None
        if isinstance(atom, Var):
            if atom == self.workgroup:
                return np.arange(grid), np.arange(grid)
            known = self._sum(self._meanings[atom], grid) if atom in self._meanings else None
            low, high = known or (np.zeros(grid, np.int64), np.full(grid, atom.high))
            return low.clip(0, atom.high), high.clip(0, atom.high)
        if (inner := self._sum(atom.of, grid)) is None:
            return None
        if not isinstance(atom, DivMod):
            return inner[0].clip(0), inner[1].clip(0)
        if symbols_in(atom.divisor):
            return None
        low, high = (x // atom.divisor for x in inner)
        if (modulus := atom.modulus) is None:
            return low, high
        wraps = low // modulus != high // modulus
        return np.where(wraps, 0, low % modulus), np.where(wraps, modulus - 1, high % modulus)
