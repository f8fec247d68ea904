"""Multiplying unsigned bytes on a unit that takes only signed ones.

Such an operand is *shifted* down by 128 on its way to the unit. The sums then lack 128 times the
sums of the other operand, which the unit finds too, by multiplying that with a fragment of ones.
"""

from collections.abc import Sequence

from rocfuse.elements.value import Value
from rocfuse.lowering.backends.backend import Backend
from rocfuse.types.datatypes import DType

_SHIFT = 128


def shifted(_: Backend, run: Value) -> Value:
    """Flip the top bits, a word at a time if there are whole words."""
    if run.lanes % 4:
        return run ^ _SHIFT
    return (run.regrouped(DType.I32) ^ _SHIFT * 0x01010101).regrouped(run.dtype)


def restored(sums: Sequence[Value], rows: int, columns: int, width: int) -> list[Value]:
    """Give `rows` x `columns` true sums, from a grid of `width` columns.

    The grid has one more row if the left operand was shifted, and one more column for the right.
    """
    grid = [sums[first : first + width] for first in range(0, len(sums), width)]
    for of_ones in grid[rows:]:
        grid = [[x + y * _SHIFT for x, y in zip(row, of_ones)] for row in grid[:rows]]
    if width > columns:
        grid = [[x + row[-1] * _SHIFT for x in row[:columns]] for row in grid]
    return [x for row in grid for x in row]
