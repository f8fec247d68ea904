"""Ops that move elements from places that another tensor names."""

from rocfuse.datatypes import INTEGERS, TensorType
from rocfuse.dialects.definition import Attribute, Definition, Element, Kind, Op
from rocfuse.dialects.ops.rules import axis_in, require
from rocfuse.elements.index import constant
from rocfuse.elements.position import Position
from rocfuse.elements.site import Site


def _operands(op: Op) -> tuple[TensorType, TensorType]:
    data, indices = op.types
    require(indices.dtype in INTEGERS, f"needs integer indices, not {indices.dtype}")
    return data, indices


def _infer_gather(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    axis = axis_in(op["axis"], data.rank)
    require(data.shape[axis] or not indices.size, "gathers from an empty axis")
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
    others = [n for n in range(data.rank) if n != axis]
    require(all(indices.shape[n] <= data.shape[n] for n in others), "has indices wider than data")
    require(data.shape[axis] or not indices.size, "gathers from an empty axis")
    return [TensorType(indices.shape, data.dtype)]


def _gather_elements(op: Op, site: Site) -> Element:
    shape, axes = op.types[0].shape, list(site.at.axes)
    axes[op["axis"]] = site.lookup((yield site.read(1, site.at)), shape[op["axis"]])
    return (yield site.read(0, Position.at(shape, axes)))


def _infer_gather_nd(op: Op) -> list[TensorType]:
    data, indices = _operands(op)
    batch = op["batch_dims"]
    require(0 <= batch < min(data.rank, indices.rank), f"has batch_dims = {batch}, out of range")
    require(data.shape[:batch] == indices.shape[:batch], "has unequal batch axes")
    end = batch + indices.shape[-1]
    require(end <= data.rank, "has more coordinates than the data has axes")
    require(all(data.shape[batch:end]) or not indices.size, "gathers from an empty axis")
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
