"""Keeping a loop's arithmetic off the vector unit.

An atom *steps* if it changes from trip to trip but is the same in all lanes of a wave. An offset is
then a part for each lane, which leaves the loop, plus a part that the scalar unit computes.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from rocfuse.elements.index import Atom, Index, Mask, mask_of, total
from rocfuse.elements.position import flatten
from rocfuse.types.extents.symbolic import symbols_in

TABLE_BITS = 32


def split(index: Index, steps: Callable[[Atom], bool]) -> tuple[Index, Index]:
    """The terms that stay, and then those that step together with the constant."""
    staying = {atom: n for atom, n in index.factors.items() if not steps(atom)}
    stepping = {atom: n for atom, n in index.factors.items() if steps(atom)}
    return Index(staying), Index(stepping, index.constant)


@dataclass(frozen=True)
class Table:
    """A mask as one word for each lane, with a bit for each value of the atoms that step.

    A convolution's padding thus costs one shift a trip, whatever the number of its conditions.
    """

    entry: Index
    """The bit for this iteration, counted from the highest. Where it is set, the mask fails."""
    failures: list[tuple[Mask, int]]
    """Masks that do not step, each with the bits to set unless it holds."""


def tabulate(mask: Mask, steps: Callable[[Atom], bool]) -> Table | None:
    """Return None if the loop's atoms take too many values, or a table would save nothing."""
    parts = [split(condition, steps) for condition in mask]
    atoms = list(dict.fromkeys(atom for _, stepping in parts for atom in stepping.factors))
    extents = [atom.high + 1 for atom in atoms]
    is_worth_it = sum(bool(stepping.factors) for _, stepping in parts) > 1
    if not is_worth_it or symbols_in(*extents) or math.prod(extents) > TABLE_BITS:
        return None
    failures: dict[Mask, int] = {}
    for entry, values in enumerate(itertools.product(*map(range, extents))):
        for staying, stepping in parts:
            moved = sum(stepping.factors.get(atom, 0) * n for atom, n in zip(atoms, values))
            if condition := mask_of(total([staying, Index(constant=stepping.constant + moved)])):
                failures[condition] = failures.get(condition, 0) | 1 << TABLE_BITS - 1 - entry
    return Table(flatten([Index({atom: 1}) for atom in atoms], extents), list(failures.items()))
