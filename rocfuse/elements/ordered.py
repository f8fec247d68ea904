"""The terms of ops that take a row's elements in order, and the order in which sorts put them."""

from dataclasses import dataclass

import numpy as np

from rocfuse.elements.convert import convert
from rocfuse.elements.index import Var
from rocfuse.elements.position import Position
from rocfuse.elements.spaces import Rows
from rocfuse.elements.terms import Monoid, Term
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import DType

_UNSIGNED = {16: DType.UI16, 32: DType.UI32, 64: DType.UI64}


@dataclass(frozen=True)
class OrderedRows:
    """The rows of an op's first input. Its results have `kept` elements for each."""

    rows: Rows
    kept: int

    @property
    def row(self) -> Var:
        return Var("row", self.rows.count)

    @property
    def column(self) -> Var:
        """Runs along a row of the inputs."""
        return Var("column", self.rows.length)

    @property
    def place(self) -> Var:
        """Runs along a row of the results. If it has all of the elements, this is `column`."""
        return Var("column", self.kept)

    @property
    def input_position(self) -> Position:
        return self.rows.position(self.row.index, self.column.index, self.rows.shape)

    @property
    def result_position(self) -> Position:
        rows = self.rows
        shape = tuple(self.kept if axis in rows.axes else n for axis, n in enumerate(rows.shape))
        return Rows(shape, rows.axes, rows.dtype).position(self.row.index, self.place.index, shape)


@dataclass(eq=False, repr=False)
class Ordered(Term):
    """What an ordered op has at one place of its result. Only the op's own schedule emits it."""

    at: Position
    inputs: tuple[Term, ...]
    """Terms over the row and the column of the op's OrderedRows."""

    def __post_init__(self) -> None:
        self._depend_on(indices=self.at.axes)
        self.operands += self.inputs


@dataclass(eq=False, repr=False)
class Prefix(Ordered):
    """The first input, combined up to here. Where a second input holds, it starts anew."""

    monoid: Monoid


@dataclass(eq=False, repr=False)
class Source(Ordered):
    """The column of the element that a stable sort of the input puts here."""

    is_descending: bool


@dataclass(eq=False, repr=False)
class Survives(Ordered):
    """Whether non-maximum suppression keeps this box.

    The inputs are whether it may be kept, the most boxes to keep, the threshold and four edges.
    """


def key_type(dtype: DType) -> DType:
    return _UNSIGNED[max(dtype.bits, 32)]


def sort_key(x: Value) -> Value:
    """An unsigned integer that is ordered as `x` is. The zeros are equal, and NaN comes last."""
    word, sign = key_type(x.dtype), 1 << x.dtype.bits - 1
    if not x.dtype.is_float:
        return convert(x, word) + sign if x.dtype.is_signed else convert(x, word)
    unsigned = _UNSIGNED[x.dtype.bits]
    bits = convert(x.bitcast(unsigned), word)
    infinity = int(np.array(np.inf, x.dtype.numpy).view(unsigned.numpy))
    size = bits & sign - 1
    return select(size > infinity, -1, select(bits < sign, sign + size, sign - size))
