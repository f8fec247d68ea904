"""Ops that fold rows of a tensor into one element each."""

from collections.abc import Callable, Generator, Iterable

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops import windows
from rocfuse.dialects.ops.rules import axis_in, require
from rocfuse.dialects.ops.sources import number
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, Var
from rocfuse.elements.monoids import MAXIMUM, MINIMUM, PRODUCT, SUM
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import Rows
from rocfuse.elements.terms import Count, Fold, Monoid, Term, apply, converted
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import ALL_TYPES, FLOATS, NUMBERS, DType, TensorType
from rocfuse.types.extents.symbolic import greatest, surely

INNERMOST = "rocfuse.innermost_axis"
"""The axis along which a reduction expects its input to lie in memory. It orders the sums."""
LAYOUT = {INNERMOST: Attribute("i64", -1, is_extension=True)}


def rows_of(op: Op, axes: Iterable[int]) -> Rows:
    """The rows that run over `axes` of the first input."""
    x, innermost = op.types[0], op.attributes.get(INNERMOST, -1)
    require(-1 <= innermost < x.rank, f"has {INNERMOST} = {innermost}, which is no axis of {x}")
    return Rows(x.shape, tuple(axes), x.dtype, innermost)


def read_row(op: Op, site: Site, rows: Rows, row: Index) -> Generator[Read, Term, tuple[Var, Term]]:
    """A variable that runs along `row` of the first input, and the element there."""
    column = site.fold_variable(rows.length, row)
    return column, (yield site.read(0, rows.position(row, column.index, op.types[0].shape)))


def read_own_row(op: Op, site: Site, rows: Rows) -> Generator[Read, Term, tuple[Var, Term]]:
    """The same for a result that has one element for each row."""
    return read_row(op, site, rows, rows.row_of_total(site.at))


def _reduced_shape(op: Op, rows: Rows) -> tuple[int, ...]:
    if op["keepdims"]:
        return tuple(1 if axis in rows.axes else n for axis, n in enumerate(rows.shape))
    return tuple(rows.shape[axis] for axis in rows.kept)


def _rows_over_axes(op: Op) -> Rows:
    x = op.types[0]
    require(op.types[1].rank <= 1 and op.types[1].dtype.is_signed, "needs a list of integer axes")
    axes = sorted({axis_in(axis, x.rank) for axis in op.integers(1)})
    if not axes and not op["noop_with_empty_axes"]:
        axes = list(range(x.rank))
    return rows_of(op, axes)


def _reduction(
    name: str, dtypes: frozenset[DType], fold: Callable[[Var, Term], Term], traits: Trait
) -> Definition:
    def element(op: Op, site: Site) -> Element:
        column, x = yield from read_own_row(op, site, _rows_over_axes(op))
        return converted(fold(column, converted(x, x.dtype.widened)), op.result.dtype)

    return Definition(
        f"hip.reduce_{name}",
        Kind.REDUCTION,
        ("x", "axes!"),
        lambda op: [TensorType(_reduced_shape(op, _rows_over_axes(op)), op.types[0].dtype)],
        element,
        {"keepdims": Attribute("i64", 1), "noop_with_empty_axes": Attribute("i64", 0), **LAYOUT},
        dtypes,
        rows=_rows_over_axes,
        traits=traits,
    )


def _folding(monoid: Monoid) -> Callable[[Var, Term], Term]:
    return lambda column, x: Fold(x.dtype, monoid, column, x)


def mean(column: Var, x: Term) -> Term:
    if not x.dtype.is_float:
        x = converted(x, DType.I64 if x.dtype.is_signed else DType.UI64)
    count = number(x.dtype, column.extent if x.dtype.is_float else greatest(column.extent, 1))
    return apply(x.dtype, lambda _, total, n: total / n, Fold(x.dtype, SUM, column, x), count)


def square(x: Term) -> Term:
    return apply(x.dtype, lambda _, v: v * v, x)


def _l2_norm(column: Var, x: Term) -> Term:
    x = x if x.dtype.is_float else converted(x, DType.F64)
    squares = Fold(x.dtype, SUM, column, square(x))
    return apply(x.dtype, Hardware.sqrt, squares)


def _rows_over_axis(op: Op) -> Rows:
    x = op.types[0]
    axis = axis_in(op["axis"], x.rank)
    require(x.shape[axis] >= 1, "has no elements to choose from")
    return rows_of(op, [axis])


def _arg_extreme(name: str, extreme: Monoid) -> Definition:
    """Define an op that gives the index of the first or last extreme. NaN counts as extreme."""

    def element(op: Op, site: Site) -> Element:
        column, x = yield from read_own_row(op, site, _rows_over_axis(op))
        counter = DType.I32 if surely(column.extent < 2**31) else DType.I64
        pick = MAXIMUM if op["select_last_index"] else MINIMUM

        def place_if_best(_: Hardware, value: Value, best: Value, place: Value) -> Value:
            is_best = value.equals(best) | value.differs(value)
            return select(is_best, place, pick.identity(counter))

        best = Fold(x.dtype.widened, extreme, column, converted(x, x.dtype.widened))
        places = apply(counter, place_if_best, x, best, Count(counter, column.index))
        return converted(Fold(counter, pick, column, places), DType.I64)

    return Definition(
        f"rocfuse.{name}",
        Kind.REDUCTION,
        ("x",),
        lambda op: [TensorType(_reduced_shape(op, _rows_over_axis(op)), DType.I64)],
        element,
        {
            "axis": Attribute("i64", 0),
            "keepdims": Attribute("i64", 1),
            "select_last_index": Attribute("i64", 0),
            **LAYOUT,
        },
        NUMBERS,
        rows=_rows_over_axis,
    )


def rows_over_pixels(op: Op) -> Rows:
    x = op.types[0]
    require(x.rank >= 3, f"needs an input of rank 3 or more, not {x}")
    return rows_of(op, range(2, x.rank))


def _infer_global_pool(op: Op) -> list[TensorType]:
    windows.check_pool_mode(op, op["mode"])
    x = op.types[0]
    return [TensorType(x.shape[:2] + (1,) * len(rows_over_pixels(op).axes), x.dtype)]


def _global_pool(op: Op, site: Site) -> Element:
    pixel, x = yield from read_own_row(op, site, rows_over_pixels(op))
    return windows.pooled(op, op["mode"], pixel, x, (), number(x.dtype.widened, pixel.extent))


ROWS = (
    _reduction("sum", NUMBERS, _folding(SUM), Trait.GROWING),
    _reduction("prod", NUMBERS, _folding(PRODUCT), Trait.GROWING),
    _reduction("max", ALL_TYPES, _folding(MAXIMUM), Trait.SUMMARISING),
    _reduction("min", ALL_TYPES, _folding(MINIMUM), Trait.SUMMARISING),
    _reduction("mean", NUMBERS, mean, Trait.SUMMARISING),
    _reduction("l2", NUMBERS, _l2_norm, Trait.SUMMARISING),
    _arg_extreme("argmax", MAXIMUM),
    _arg_extreme("argmin", MINIMUM),
    Definition(
        "hip.global_pool",
        Kind.REDUCTION,
        ("x",),
        _infer_global_pool,
        _global_pool,
        {"mode": Attribute("i64"), "p": Attribute("i64", 2), **LAYOUT},
        FLOATS,
        rows=rows_over_pixels,
        traits=Trait.SUMMARISING,
    ),
)
