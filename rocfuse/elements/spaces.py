"""The iteration spaces of reductions and contractions, which their schedules divide up."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import takewhile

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
    innermost: int = -1
    """The axis along which memory is expected to run, if not the last. It is counted fastest."""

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
        every = self._in_memory(range(len(self.shape)))
        longer = [axis for axis in every if possibly(self.shape[axis] > 1)]
        return not longer or longer[-1] in self.axes

    @property
    def run(self) -> int:
        """How many elements of a row are neighbours in memory."""
        if self.innermost >= 0:
            return self.shape[self.innermost] if self.innermost in self.axes else 1
        inward = reversed(range(len(self.shape)))
        reduced = takewhile(lambda axis: axis in self.axes or self.shape[axis] == 1, inward)
        return math.prod(self._extents(reduced))

    def row_of(self, position: Position) -> Index:
        return self._row_at(dict(enumerate(position.reshaped(self.shape).axes)))

    def position(self, row: Index, column: Index, shape: Shape) -> Position:
        """Element `column` of `row`, in the tensor's own `shape`."""
        places = self._places(self.kept, row) | self._places(self.axes, column)
        return Position.at(self.shape, (places[n] for n in sorted(places))).reshaped(shape)

    def row_of_total(self, position: Position) -> Index:
        """The row that `position` stands for, in a tensor that has one element for each."""
        if self._in_memory(self.kept) == self.kept:
            return position.offset
        return self._row_at(dict(zip(self.kept, position.reshaped(self._extents(self.kept)).axes)))

    def total_position(self, row: Index, shape: Shape) -> Position:
        """The place of `row` in such a tensor."""
        if self._in_memory(self.kept) == self.kept:
            return Position.flat(shape, row)
        places = self._places(self.kept, row)
        return Position.at(self._extents(self.kept), (places[n] for n in self.kept)).reshaped(shape)

    def _in_memory(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(axes, key=lambda axis: axis == self.innermost))

    def _extents(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def _places(self, axes: Iterable[int], count: Index) -> dict[int, Index]:
        order = self._in_memory(axes)
        return dict(zip(order, unflatten(count, self._extents(order))))

    def _row_at(self, places: Mapping[int, Index]) -> Index:
        order = self._in_memory(self.kept)
        return flatten([places[axis] for axis in order], self._extents(order))


@dataclass(frozen=True)
class Scores:
    """Where attention's weights come from: a product of queries and keys, `depth` deep."""

    queries: int
    """The queries in one head. If heads share their keys, the matmul's `m` is a multiple of it."""
    depth: int
    is_causal: bool
    fills_past_diagonal: bool = False
    """Whether causality gives hidden keys a finite score, so that they may still have weight."""
    masks_by_row: bool = False
    """Whether a mask differs from query to query, so that it waits in registers."""


@dataclass(frozen=True)
class Packing:
    """A right matrix of small integers, which lie side by side along K."""

    bits: int
    run: int
    """This many neighbours share a scale. It divides K."""


@dataclass(frozen=True)
class WindowAxis:
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1

    def inputs_of(self, outputs: int) -> int:
        """How many places a run of outputs reaches over."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    """How a convolution's rows share their terms: a tap of an output reads the *place*
    `output * stride + tap * dilation`. The rows count through the images and the outputs."""

    images: int
    channels: int
    axes: tuple[WindowAxis, ...]
    is_channels_last: bool
    """Whether the op sums over its channels fastest, as it does with packed filters."""
    sample: Callable[..., list[Index]] = field(compare=False)
    """Maps a batch, image, channel and places to the image's axes. Outside them it is zero."""
    weight: Callable[..., list[Index]] = field(compare=False)
    """Maps a batch, column, channel and taps to the filters' axes."""

    @property
    def pixels(self) -> int:
        return self.images * math.prod(x.outputs for x in self.axes)

    def resized(self, resize: Callable[[int], int]) -> "Window":
        axes = tuple(replace(x, outputs=resize(x.outputs)) for x in self.axes)
        return replace(self, images=resize(self.images), axes=axes)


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
    window: Window | None = None
    """This is set for a convolution with fixed taps that are the same for all of its pixels."""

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
        window = self.window and self.window.resized(resize)
        return replace(self, batch=batch, m=m, n=n, k=k, scores=scores, window=window)
