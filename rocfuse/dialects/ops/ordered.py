"""Ops that take each row in order: a scan, a sort, non-maximum suppression, and a binary search."""

from collections.abc import Generator

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op, Trait
from rocfuse.dialects.ops.rules import (
    axis_in,
    broadcast,
    require,
    require_broadcasts_to,
    require_equal,
    require_one_dtype,
)
from rocfuse.elements.convert import convert
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, constant
from rocfuse.elements.monoids import MAXIMUM, MINIMUM, PRODUCT, SUM
from rocfuse.elements.ordered import OrderedRows, Prefix, Source, Survives, sort_key
from rocfuse.elements.position import Position
from rocfuse.elements.site import Read, Site
from rocfuse.elements.spaces import Rows
from rocfuse.elements.terms import After, Bisection, Literal, Term, apply, converted
from rocfuse.elements.value import Value
from rocfuse.types.datatypes import INTEGERS, NUMBERS, DType, Shape, TensorType

SCAN, SORT, SUPPRESS, SEARCH = (f"rocfuse.{x}" for x in ("scan", "sort", "suppress", "search"))
WHOLE_ROW = -1
"""The `count` of a sort that gives every element."""

_MONOIDS = {"sum": SUM, "prod": PRODUCT, "max": MAXIMUM, "min": MINIMUM}
_EDGES = 4


def ordered_rows(op: Op) -> OrderedRows:
    x, count = op.types[0], op.attributes.get("count", WHOLE_ROW)
    rows = Rows(x.shape, (axis_in(op.attributes.get("axis", -1), x.rank),), x.dtype)
    return OrderedRows(rows, rows.length if count == WHOLE_ROW else count)


def _along_row(op: Op, number: int) -> Generator[Read, Term, Term]:
    """A result depends on all of a row, so the row is read apart from the site's mask."""
    position = ordered_rows(op).input_position
    return (yield Read(number, position.broadcast_from(op.types[number].shape), ()))


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _moved(at: Position, shape: Shape, axis: int, place: Index) -> Position:
    """The position in a tensor of `shape` that differs from `at` along one axis."""
    return Position.at(shape, (*at.axes[:axis], place, *at.axes[axis + 1 :]))


def _infer_scan(op: Op) -> list[TensorType]:
    axis_in(op["axis"], op.types[0].rank)
    require(op["kind"] in _MONOIDS, f'has kind = "{op["kind"]}", not one of {", ".join(_MONOIDS)}')
    if op.has(1):
        require(op.types[1].dtype.is_bool, f"needs booleans for 'starts', not {op.types[1]}")
        require_broadcasts_to(op.types[1].shape, op.types[0].shape, "'starts'")
    return [op.types[0]]


def _scan(op: Op, site: Site) -> Element:
    wide, inputs = op.result.dtype.widened, []
    for number in filter(op.has, range(2)):
        inputs.append(converted((yield from _along_row(op, number)), wide))
    return converted(Prefix(wide, site.at, tuple(inputs), _MONOIDS[op["kind"]]), op.result.dtype)


def _infer_sort(op: Op) -> list[TensorType]:
    x, space = op.types[0], ordered_rows(op)
    complaint = f"cannot take {space.kept} of {space.rows.length} elements"
    require(space.kept >= 0, complaint)
    require(space.kept <= space.rows.length, complaint)
    shape = _with_extent(x.shape, space.rows.axes[0], space.kept)
    return [TensorType(shape, x.dtype), TensorType(shape, DType.I64)]


def _sort(op: Op, site: Site) -> Element:
    source = Source(DType.I64, site.at, ((yield from _along_row(op, 0)),), op["descending"])
    if site.result == 1:
        return source
    rows = ordered_rows(op).rows
    column = site.lookup(source, rows.length)
    element = yield site.read(0, _moved(site.at, rows.shape, rows.axes[0], column))
    # A row that is one element, or a broadcast of one, is read without its column.
    return After(element.dtype, element, (source,))


def _infer_suppress(op: Op) -> list[TensorType]:
    eligible, boxes, most, threshold = op.types
    require(eligible.rank >= 1, "needs a row of candidates")
    complaint = f"needs {_EDGES} floats in 'boxes' for each of {eligible}, not {boxes}"
    require(boxes.dtype.is_float, complaint)
    require_equal((*eligible.shape, _EDGES), boxes.shape, complaint)
    require(not most.rank and most.dtype in INTEGERS, f"needs an integer for 'most', not {most}")
    is_float = not threshold.rank and threshold.dtype.is_float
    require(is_float, f"needs a float for 'threshold', not {threshold}")
    return [eligible]


def _suppress(op: Op, site: Site) -> Element:
    boxes, axes = op.types[1], ordered_rows(op).input_position.axes
    inputs = [(yield from _along_row(op, 0)), converted((yield from _along_row(op, 2)), DType.I64)]
    floats = [(yield from _along_row(op, 3))]
    for edge in range(_EDGES):
        floats.append((yield Read(1, Position.at(boxes.shape, (*axes, constant(edge))), ())))
    inputs += (converted(term, DType.F32) for term in floats)
    return Survives(DType.I1, site.at, tuple(inputs))


def _infer_search(op: Op) -> list[TensorType]:
    keys, values = op.types
    require_one_dtype(op)
    require(keys.rank == values.rank, "needs values of the keys' rank")
    shape = _with_extent(keys.shape, axis_in(op["axis"], keys.rank), 1)
    return [TensorType(broadcast([shape, values.shape]), DType.I64)]


def _search(op: Op, site: Site) -> Element:
    keys, axis = op.types[0], op["axis"] % op.result.rank
    if keys.size == 0:
        return Literal(DType.I64, 0)
    column = site.fold_variable(keys.shape[axis], *site.at.axes)
    key = yield site.read(0, _moved(site.at, keys.shape, axis, column.index))
    value = yield site.read(1, site.at.broadcast_from(op.types[1].shape))

    def is_before(_: Hardware, *pair: Value) -> Value:
        a, b = (sort_key(convert(x, keys.dtype)) for x in pair)
        return a <= b if op["inclusive"] else a < b

    return Bisection(DType.I64, SUM, column, apply(DType.I64, is_before, key, value))


_AXIS = {"axis": Attribute("i64", -1)}

ROWS = (
    Definition(
        SCAN,
        Kind.ORDERED,
        ("x", "starts?"),
        _infer_scan,
        _scan,
        _AXIS | {"kind": Attribute("string", "sum")},
        NUMBERS,
        traits=Trait.GROWING,
    ),
    Definition(
        SORT,
        Kind.ORDERED,
        ("x",),
        _infer_sort,
        _sort,
        _AXIS | {"descending": Attribute("bool", False), "count": Attribute("extent", WHOLE_ROW)},
        traits=Trait.SUMMARISING,
    ),
    Definition(
        SUPPRESS,
        Kind.ORDERED,
        ("eligible", "boxes", "most", "threshold"),
        _infer_suppress,
        _suppress,
        dtypes=frozenset({DType.I1}),
    ),
    Definition(
        SEARCH,
        Kind.WINDOW,
        ("keys", "values"),
        _infer_search,
        _search,
        _AXIS | {"inclusive": Attribute("bool", False)},
    ),
)
