"""Ops that move elements from places that another tensor names, and one that checks places."""

import typing
from collections.abc import Callable, Sequence
from functools import partial

from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op
from rocfuse.dialects.demands import Demand, Range
from rocfuse.dialects.ops.rules import axis_in, require, require_equal, require_fixed, spell
from rocfuse.elements.hardware import Hardware
from rocfuse.elements.index import Index, constant
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site, extent_term
from rocfuse.elements.terms import Term, apply, converted, keeping_checks
from rocfuse.elements.value import Value, select
from rocfuse.types.datatypes import INTEGERS, MOVABLE, DType, Shape, TensorType
from rocfuse.types.extents.symbolic import symbols_in

IN_RANGE = "rocfuse.in_range"
INDICES = "rocfuse.indices"
Indices = typing.Literal["signed", "unsigned", "clamped"]
"""What a gather allows: -n to n - 1, 0 to n - 1, or any index."""
CLAMPED = {INDICES: "clamped"}
"""The attribute of a gather whose indices are the compiler's own, and need no check."""


def _operands(op: Op) -> tuple[TensorType, TensorType]:
    data, indices = op.types
    require(indices.dtype in INTEGERS, f"needs integer indices, not {indices.dtype}")
    kinds = typing.get_args(Indices)
    require(op[INDICES] in kinds, f'has {INDICES} = "{op[INDICES]}", not one of {", ".join(kinds)}')
    return data, indices


def _allowed(op: Op, extent: int) -> Range:
    return -extent if op[INDICES] == "signed" else 0, extent - 1


def _picked(
    op: Op, site: Site, before: Sequence[Index], indices: Sequence[Term], after: Sequence[Index]
) -> Element:
    """The element of the data for which `indices` give the axes between `before` and `after`."""
    shape = op.types[0].shape
    extents = shape[len(before) :]
    checked = [site.within(x, *_allowed(op, n)) for x, n in zip(indices, extents)]
    places = map(site.lookup, checked, extents)
    element = yield site.read(0, Position.at(shape, (*before, *places, *after)))
    # No index is needed to read an axis of one element, or one that is broadcast.
    return keeping_checks(element, checked)


def _require_something_to_gather(extent: int, indices: TensorType) -> None:
    is_empty_too = indices.size == 0 or (symbols_in(extent) and indices.size % extent == 0)
    require(is_empty_too or extent >= 1, "gathers from an empty axis")


def _infer_gather(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    axis = axis_in(op["axis"], data.rank)
    _require_something_to_gather(data.shape[axis], indices)
    return [TensorType(data.shape[:axis] + indices.shape + data.shape[axis + 1 :], data.dtype)]


def _gather(op: Op, site: Site) -> Element:
    data, indices = op.types
    axis, axes = op["axis"] % data.rank, site.at.axes
    after = axis + indices.rank
    index = yield site.read(1, Position.at(indices.shape, axes[axis:after]))
    return (yield from _picked(op, site, axes[:axis], [index], axes[after:]))


def _infer_gather_elements(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    axis = axis_in(op["axis"], data.rank)
    require(data.rank == indices.rank, "needs indices of the data's rank")
    for n in range(data.rank):
        require(n == axis or indices.shape[n] <= data.shape[n], "has indices wider than data")
    _require_something_to_gather(data.shape[axis], indices)
    return [TensorType(indices.shape, data.dtype)]


def _gather_elements(op: Op, site: Site) -> Element:
    axis, axes = op["axis"] % op.result.rank, site.at.axes
    index = yield site.read(1, site.at)
    return (yield from _picked(op, site, axes[:axis], [index], axes[axis + 1 :]))


def _infer_gather_nd(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    batch = op["batch_dims"]
    require(0 <= batch < min(data.rank, indices.rank), f"has batch_dims = {batch}, out of range")
    require_equal(data.shape[:batch], indices.shape[:batch], "has unequal batch axes")
    require_fixed(indices.shape[-1:], "a number of coordinates")
    end = batch + indices.shape[-1]
    require(end <= data.rank, "has more coordinates than the data has axes")
    for extent in data.shape[batch:end]:
        _require_something_to_gather(extent, indices)
    return [TensorType(indices.shape[:-1] + data.shape[end:], data.dtype)]


def _gather_nd(op: Op, site: Site) -> Element:
    indices = op.types[1]
    outer, inner = site.at.axes[: indices.rank - 1], site.at.axes[indices.rank - 1 :]
    coordinates = []
    for n in range(indices.shape[-1]):
        coordinates.append((yield site.read(1, Position.at(indices.shape, (*outer, constant(n))))))
    return (yield from _picked(op, site, outer[: op["batch_dims"]], coordinates, inner))


def _demand(extents: Callable[[Op], Shape], op: Op) -> Demand | None:
    shape = extents(op)
    if op[INDICES] == "clamped" or not shape:
        return None
    axes = f"an axis of {shape[0]}" if len(shape) == 1 else f"axes of {spell(shape)}"
    ranges = tuple(_allowed(op, extent) for extent in shape)
    return Demand(1, f"index {{}} is out of range for {axes} elements", ranges)


def _one_axis(op: Op) -> Shape:
    return (op.types[0].shape[op["axis"]],)


def _coordinates(op: Op) -> Shape:
    data, indices = op.types
    return data.shape[op["batch_dims"] :][: indices.shape[-1]]


def index_axes(op: Op) -> slice | None:
    """The axes of a gather's result that run over its indices. None for any other op."""
    match op.name:
        case "hip.gather":
            axis = op["axis"] % op.types[0].rank
            return slice(axis, axis + op.types[1].rank)
        case "hip.gather_elements":
            return slice(None)
        case "hip.gather_nd":
            return slice(op.types[1].rank - 1)
    return None


def _infer_in_range(op: Op) -> list[TensorType]:
    return [TensorType(op.types[0].shape, DType.I64)]


def _in_range(op: Op, site: Site) -> Element:
    given, low, high = (yield site.read(0, site.at)), op["least"], op["most"]

    def clamp(_: Hardware, x: Value, least: Value, most: Value) -> Value:
        # Only the largest ui64 look negative.
        x = select(x < 0, most, x) if given.dtype.is_unsigned else x
        return x.minimum(most).maximum(least)

    checked = converted(site.within(given, low, high), DType.I64)
    return apply(DType.I64, clamp, checked, extent_term(low), extent_term(high))


def _demand_in_range(op: Op) -> Demand:
    low, high = op["least"], op["most"]
    return Demand(0, f"{op['what']} {{}} is outside {low} to {high}", ((low, high),))


_GATHERS = (
    ("hip.gather", _infer_gather, _gather, "axis", _one_axis),
    ("hip.gather_elements", _infer_gather_elements, _gather_elements, "axis", _one_axis),
    ("hip.gather_nd", _infer_gather_nd, _gather_nd, "batch_dims", _coordinates),
)

ROWS = (
    *(
        Definition(
            name,
            Kind.VIEW,
            ("data", "indices"),
            infer,
            element,
            {
                attribute: Attribute("i64", 0),
                INDICES: Attribute("string", "signed", is_essential=False),
            },
            MOVABLE,
            demand=partial(_demand, extents),
            verified=False,
        )
        for name, infer, element, attribute, extents in _GATHERS
    ),
    Definition(
        IN_RANGE,
        Kind.POINTWISE,
        ("x",),
        _infer_in_range,
        _in_range,
        {
            "least": Attribute("extent"),
            "most": Attribute("extent"),
            "what": Attribute("string", "index", is_essential=False),
        },
        INTEGERS,
        demand=_demand_in_range,
    ),
)
