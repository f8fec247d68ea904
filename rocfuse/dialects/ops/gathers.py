"""Ops that move elements from places that another tensor names."""

from rocfuse.datatypes import INTEGERS, TensorType
from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op
from rocfuse.dialects.ops.rules import axis_in, require, require_equal, require_fixed
from rocfuse.elements.index import constant
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site
from rocfuse.extents.symbolic import symbols_in


def _operands(op: Op) -> tuple[TensorType, TensorType]:
    data, indices = op.types
    require(indices.dtype in INTEGERS, f"needs integer indices, not {indices.dtype}")
    return data, indices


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
    place = site.lookup(index, data.shape[axis])
    return (yield site.read(0, Position.at(data.shape, (*axes[:axis], place, *axes[after:]))))


def _infer_gather_elements(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    axis = axis_in(op["axis"], data.rank)
    require(data.rank == indices.rank, "needs indices of the data's rank")
    for n in range(data.rank):
        require(n == axis or indices.shape[n] <= data.shape[n], "has indices wider than data")
    _require_something_to_gather(data.shape[axis], indices)
    return [TensorType(indices.shape, data.dtype)]


def _gather_elements(op: Op, site: Site) -> Element:
    shape, axes = op.types[0].shape, list(site.at.axes)
    axes[op["axis"]] = site.lookup((yield site.read(1, site.at)), shape[op["axis"]])
    return (yield site.read(0, Position.at(shape, axes)))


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
    data, indices = op.types
    outer, inner = site.at.axes[: indices.rank - 1], site.at.axes[indices.rank - 1 :]
    axes = list(outer[: op["batch_dims"]])
    for coordinate in range(indices.shape[-1]):
        index = yield site.read(1, Position.at(indices.shape, (*outer, constant(coordinate))))
        axes.append(site.lookup(index, data.shape[len(axes)]))
    return (yield site.read(0, Position.at(data.shape, (*axes, *inner))))


ROWS = tuple(
    Definition(
        name,
        Kind.VIEW,
        ("data", "indices"),
        infer,
        element,
        {attribute: Attribute("i64", 0)},
        verified=False,
    )
    for name, infer, element, attribute in (
        ("hip.gather", _infer_gather, _gather, "axis"),
        ("hip.gather_elements", _infer_gather_elements, _gather_elements, "axis"),
        ("hip.gather_nd", _infer_gather_nd, _gather_nd, "batch_dims"),
    )
)
