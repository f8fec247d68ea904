"""The iteration spaces of reductions and contractions, which their schedules divide up."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from rocfuse.elements.index import Index
from rocfuse.elements.position import Position, flatten, unflatten
from rocfuse.types.datatypes import DType, Shape
from rocfuse.types.extents.symbolic import possibly, typical
from rocfuse.types.extents.values import substitute


def _typical(extent: int) -> int:
    """The size that configs are chosen for. It is at least 1 unless the extent is always 0."""
    return 0 if extent == 0 else max(typical(extent), 1)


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
    def typical(self) -> "Rows":
        return replace(self, shape=tuple(map(_typical, self.shape)))

    def at(self, values: Mapping[str, int]) -> "Rows":
        return replace(self, shape=tuple(substitute(n, values) for n in self.shape))

    @property
    def run_along_memory(self) -> bool:
        """Whether the innermost axis that matters is a reduced one."""
        longer = [axis for axis, extent in enumerate(self.shape) if possibly(extent > 1)]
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
class Scores:
    """Where attention's weights come from: a product of queries and keys, `depth` deep."""

    queries: int
    """The queries in one head. If heads share their keys, the matmul's `m` is a multiple of it."""
    depth: int
    is_causal: bool


@dataclass(frozen=True)
class Packing:
    """A right matrix of small integers, which lie side by side along K."""

    bits: int
    run: int
    """This many neighbours share a scale. It divides K."""


@dataclass(frozen=True)
class MatmulShape:
    """`batch` matrix products of m x k by k x n."""

    batch: int
    m: int
    n: int
    k: int
    dtype: DType
    position: Callable[[Index, Index, Index], Position]
    """Maps (batch, m, n) to the op's result. A point past the end of an axis is not stored."""
    scores: Scores | None = None
    """This is set for attention, whose left matrix is their softmax and whose `k` counts keys."""
    packing: Packing | None = None
    shares_of_k: tuple[Fraction, ...] = (Fraction(1),)
    """How much of K each batch needs, repeating. Past that, both of its matrices are zero."""

    @property
    def work(self) -> int:
        """How many multiplies it takes."""
        return self.batch * self.m * self.n * self.k

    @property
    def typical(self) -> "MatmulShape":
        return self._resized(_typical)

    def at(self, values: Mapping[str, int]) -> "MatmulShape":
        return self._resized(lambda extent: substitute(extent, values))

    def _resized(self, resize: Callable[[int], int]) -> "MatmulShape":
        """The result is only for choosing a config, since `position` stays as it is."""
        batch, m, n, k = map(resize, (self.batch, self.m, self.n, self.k))
        scores = self.scores and replace(self.scores, queries=resize(self.scores.queries))
        return replace(self, batch=batch, m=m, n=n, k=k, scores=scores)
