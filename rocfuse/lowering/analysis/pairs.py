"""Epilogues that combine two columns of a product, as a gated MLP and a rotary embedding do.

The columns come in blocks, and each column of a block's first half is paired with the one in the
same place of its second half. A kernel takes the columns in an order that makes the two
neighbours. Each column's weights lie along K, so that order costs their loads nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops import packed
from rocfuse.elements.index import Atom, DivMod, Index, Mask, Var
from rocfuse.elements.position import Position
from rocfuse.elements.value import Value
from rocfuse.types.extents.symbolic import symbols_in

MATMULS = ("hip.matmul", "hip.gemm", packed.MATMUL)
_MOST_POINTS = 2**20
"""Places are compared by trying all of them, up to this many."""


@dataclass(frozen=True)
class Pairing:
    distance: int
    """How many columns of the product lie between the two of a pair."""
    run: int
    """The kernel takes this many columns of a first half, and then their partners."""

    def column(self, n: Index, *, of_partner: bool = False) -> Index:
        """The column of the product that is number `n` in the kernel's order, or its partner."""
        block, half = 2 * self.distance, n // self.run % 2
        place = n % block // (2 * self.run) * self.run + n % self.run
        return n // block * block + (1 - half if of_partner else half) * self.distance + place

    def partner(self, n: Index) -> Index:
        """The partner's number in the kernel's order."""
        return n + self.run - n // self.run % 2 * 2 * self.run

    def partners(self, sums: Value) -> Value:
        """The partners of a vector of whole pairs."""
        firsts = range(0, sums.lanes, self.run)
        return Value.join([sums.slice(first ^ self.run, self.run) for first in firsts])


def is_projection(op: Op) -> bool:
    """Whether it multiplies floats by one matrix of a fixed size."""
    if op.name not in MATMULS or not op.result.dtype.is_float or op.types[1].symbols:
        return False
    if op.name == packed.MATMUL:
        return not op.has(packed.GROUPS)
    return math.prod(op.types[1].shape[:-2]) == 1 and op.types[1].size > 0


def distance_between(own: Position, other: Position, mask: Mask) -> int | None:
    """Wherever `mask` holds, is `other` the element at `own` (0), or its partner at a distance?"""
    if own.axes[:-1] != other.axes[:-1]:
        return None
    return _distance(own.axes[-1], other.axes[-1], mask, own.shape[-1])


@lru_cache(maxsize=1024)
def _distance(own: Index, other: Index, mask: Mask, columns: int) -> int | None:
    variables = sorted(own.variables | other.variables, key=lambda var: var.digest)
    extents = [var.extent for var in variables]
    if not (_is_plain(own) and _is_plain(other)) or math.prod(extents) > _MOST_POINTS:
        return None
    grid = dict(zip(variables, np.indices(extents)))
    wanted = np.ones(extents, bool)
    for condition in mask:  # leaving one out only asks for more
        if _is_plain(condition) and condition.variables <= grid.keys():
            wanted &= _values(condition, grid) >= 0
    here, there = (np.broadcast_to(_values(x, grid), extents)[wanted] for x in (own, other))
    distance = int(abs(there - here).max(initial=0))
    if distance == 0:
        return 0
    partners = here + distance - here // distance % 2 * 2 * distance
    return distance if columns % (2 * distance) == 0 and (there == partners).all() else None


def _is_plain(index: Index) -> bool:
    """Whether it has no symbols, and no index that is read from a tensor."""

    def is_plain(atom: Atom) -> bool:
        if isinstance(atom, Var):
            return type(atom) is Var and not symbols_in(atom.extent)
        numbers = (atom.divisor, atom.modulus or 1) if isinstance(atom, DivMod) else ()
        return not symbols_in(*numbers) and _is_plain(atom.of)

    numbers = (index.constant, *index.factors.values())
    return not symbols_in(*numbers) and all(map(is_plain, index.factors))


def _values(index: Index, grid: Mapping[Var, Any]) -> Any:
    def values(atom: Atom) -> Any:
        if isinstance(atom, Var):
            return grid[atom]
        if not isinstance(atom, DivMod):
            return np.maximum(_values(atom.of, grid), 0)
        quotient = _values(atom.of, grid) // atom.divisor
        return quotient if atom.modulus is None else quotient % atom.modulus

    return sum((values(atom) * factor for atom, factor in index.factors.items()), index.constant)
