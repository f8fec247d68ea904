"""The iteration spaces of reductions and contractions, which their schedules divide up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rocfuse.datatypes import DType, Shape
from rocfuse.elements.index import Index
from rocfuse.elements.position import Position, flatten, unflatten


@dataclass(frozen=True)
class Rows:
    """A tensor, seen with `shape`, as rows that run over the reduced `axes`."""

    shape: Shape
    axes: tuple[int, ...]
    dtype: DType

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.kept)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def run_along_memory(self) -> bool:
        """Whether the innermost axis that matters is a reduced one."""
        longer = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        return not longer or longer[-1] in self.axes

    def row_of(self, position: Position) -> Index:
        axes = position.reshaped(self.shape).axes
        return flatten([axes[n] for n in self.kept], [self.shape[n] for n in self.kept])

    def position(self, row: Index, column: Index, shape: Shape) -> Position:
        """Element `column` of `row`, in the tensor's own `shape`."""
        places = dict(zip(self.kept, unflatten(row, [self.shape[n] for n in self.kept])))
        places.update(zip(self.axes, unflatten(column, [self.shape[n] for n in self.axes])))
        return Position.at(self.shape, (places[n] for n in sorted(places))).reshaped(shape)


@dataclass(frozen=True)
class Product:
    """`batch` matrix products of m x k by k x n."""

    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    position: Callable[[Index, Index, Index], Position]
    """From (batch, m, n) to the op's result. A point past the end of an axis is not stored."""
