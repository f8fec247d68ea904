"""Gathers and scatters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rocfuse.dialects.ops.gathers import CLAMPED, Indices
from rocfuse.dialects.ops.rules import axis_in, require, require_equal, require_fixed
from rocfuse.frontends.conditions import require_of_runs
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    along,
    axis_of,
    cast,
    checked_places,
    concat,
    counts_along,
    expand,
    from_start,
    gather,
    in_range,
    iota,
    narrow,
    never_empty,
    positions,
    reduce,
    reshape,
    spans,
    take,
    unsqueeze,
    update,
    where,
)
from rocfuse.frontends.vocabulary.scattering import SCATTER_REDUCTIONS, scatter, scatter_elements
from rocfuse.frontends.vocabulary.selection import Selected, fill_selected
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly

_COUNT_FROM_START = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
"""ONNX defines these by gathers, but no label of theirs may be negative."""


def _require_inside(node: Node, indices: Tensor, extent: int) -> None:
    """What is known of the indices now may be an error, or may narrow the symbols' ranges."""
    require(not indices.dtype.is_float, f"needs integer indices, not {indices.dtype}")
    if not node.is_certain:
        return
    ends = spans(indices)
    if indices.known is not None and 0 < indices.size <= MOST_ELEMENTS:
        ends = [(int(indices.known.min()), int(indices.known.max()))]
    complaint = f"has an index outside an axis of {extent} elements"
    for low, high in ends:
        require_of_runs(high < extent, complaint)
        require_of_runs(low >= -extent, complaint)


def _may_find_nothing(node: Node, extent: int) -> bool:
    """Whether data can leave an axis empty, as a selection can. That is no error without indices.

    An axis of the model's inputs is instead assumed not to be empty.
    """
    return possibly(extent < 1) and node.read_backs.depends_on_data(extent)


def _gathering(pick: Callable[[Tensor, Tensor, int, Indices], Tensor], node: Node) -> Tensor:
    x, indices = node.tensors()
    axis, is_signed = axis_of(x, node["axis"]), node.owner not in _COUNT_FROM_START
    if is_signed and _may_find_nothing(node, x.shape[axis]):
        return pick(never_empty(x, axis), _places(node, indices, x.shape[axis]), axis, "clamped")
    _require_inside(node, indices, x.shape[axis])
    return pick(x, indices, axis, "signed" if is_signed else "unsigned")


def _gather_nd(node: Node) -> Tensor:
    (x, indices), batch = node.tensors(), node.get("batch_dims", 0)
    require_fixed(indices.shape[-1:], "a number of coordinates")
    extents = x.shape[batch:][: indices.shape[-1] if indices.rank else 0]
    if not any(_may_find_nothing(node, extent) for extent in extents):
        return apply("hip.gather_nd", x, indices, batch_dims=batch)
    require(len(extents) == indices.shape[-1], "has more coordinates than the data has axes")
    places = []
    for number, extent in enumerate(extents):
        x = never_empty(x, batch + number)
        places.append(_places(node, narrow(indices, indices.rank - 1, number, 1), extent))
    attributes: dict[str, Any] = {"batch_dims": batch, **CLAMPED}
    return apply("hip.gather_nd", x, concat(places, -1), **attributes)


def _places(node: Node, indices: Tensor, extent: int) -> Tensor:
    _require_inside(node, indices, extent)
    return checked_places(indices, extent)


def _scatter_elements(node: Node) -> Tensor:
    x, indices, updates = node.tensors()
    axis = axis_of(x, node["axis"])
    complaint = f"cannot scatter {updates.type} by {indices.type} into {x.type}"
    require_equal((x.rank, *indices.shape), (updates.rank, *updates.shape), complaint)
    places = _places(node, indices, x.shape[axis])
    return scatter_elements(x, places, updates, axis, node.get("reduction", "none"))


def _scatter_nd(node: Node) -> Tensor:
    x, indices, updates = node.tensors()
    require_fixed(indices.shape[-1:], "a number of coordinates")
    require(indices.rank >= 1 and indices.shape[-1] <= x.rank, "has indices of the wrong shape")
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    complaint = f"cannot scatter {updates.type} by {indices.type} into {x.type}"
    require_equal(indices.shape[:-1] + x.shape[depth:], updates.shape, complaint)
    reduction, width = node.get("reduction", "none"), math.prod(x.shape[depth:])
    if (found := _as_one_axis(x, indices)) is not None:
        axis, coordinate = found
        places = reshape(coordinate, indices.shape[:-1] + (1,) * (x.rank - depth))
        return scatter(x, _places(node, places, x.shape[axis]), updates, axis, reduction)
    table = reshape(x, (math.prod(x.shape[:depth]), width))
    updates = reshape(updates, (count, width))
    if reduction == "none" and (selected := _selection_in(node, x, indices)) is not None:
        return reshape(fill_selected(table, selected, updates), x.shape)
    rows = expand(integers(0), (count, 1))
    for axis, extent in enumerate(x.shape[:depth]):
        coordinate = narrow(reshape(indices, (count, depth)), 1, axis, 1)
        rows = _places(node, coordinate, extent) + rows * extent
    return reshape(scatter(table, rows, updates, 0, reduction), x.shape)


def _as_one_axis(x: Tensor, indices: Tensor) -> tuple[int, Tensor] | None:
    """The only axis along which updates move, and their coordinate, as in `x[:, :, i] = y`."""
    *grid, depth = indices.shape
    is_joined = indices.step and indices.step.name == "tensor.concat"
    if not is_joined or len(grid) != depth or {y.shape for y in indices.operands} != {(*grid, 1)}:
        return None
    moving = [
        (axis, coordinate)
        for axis, coordinate in enumerate(indices.operands)
        if not (grid[axis] == x.shape[axis] and counts_along(coordinate, axis))
    ]
    return moving[0] if len(moving) == 1 else None


def _selection_in(node: Node, x: Tensor, indices: Tensor) -> Selected | None:
    """The selection that `NonZero` has made of a mask, as in `x[mask] = y`."""
    if not indices.step or indices.step.name != "hip.transpose" or indices.step["perm"] != (1, 0):
        return None
    selected = node.scope.selections.get(indices.operands[0])
    return selected if selected and selected.mask.shape == x.shape[: indices.shape[1]] else None


def _tensor_scatter(node: Node) -> Tensor:
    cache, rows = node.x, node.input(1)
    axis = axis_of(cache, node["axis"])
    require(axis > 0 and rows.rank == cache.rank, f"cannot write {rows.type} to {cache.type}")
    first, is_circular = integers([0]), node["mode"] == "circular"
    if node.has(2):
        last = 2**63 - 1 if is_circular else cache.shape[axis] - rows.shape[axis]
        first = in_range(node.input(2), 0, last, "write index")
        # A clamped index would overwrite good rows of a cache that is updated in place,
        # so one bad index keeps every item from being written.
        is_valid = cast(first.equals(cast(node.input(2), DType.I64)), DType.I32)
        first = where(reduce("min", is_valid, range(is_valid.rank)) > 0, first, -1)
    return update(cache, rows, along(first, 0, cache.rank), axis, circular=is_circular)


def _one_hot(node: Node) -> Tensor:
    indices, values = node.x, node.input(2)
    if node.is_data(1):
        depth = node.read_back(cast(node.input(1), DType.I64), "the depth", least=1)
    else:
        depth = node.extent(1)
    require(depth >= 1, "needs a positive depth and two values")
    require_equal([values.size], [2], "needs a positive depth and two values")
    axis = axis_in(node["axis"], indices.rank + 1)
    indices = from_start(indices, depth)  # onnxruntime does so before opset 11 too
    is_hot = unsqueeze(indices, axis).equals(along(iota(depth), axis, indices.rank + 1))
    off, on = (gather(reshape(values, [2]), integers(n), 0) for n in (0, 1))
    return where(is_hot, on, off)


def _reverse_sequence(node: Node) -> Tensor:
    x, time = node.x, axis_of(node.x, node["time_axis"])
    lengths = in_range(node.input(1), 0, x.shape[time], "sequence length")
    lengths = along(lengths, node["batch_axis"], x.rank)
    steps = positions(x, time)
    return take(x, expand(where(steps < lengths, lengths - 1 - steps, steps), x.shape), time)


_REDUCTIONS = {"reduction": ("none", *SCATTER_REDUCTIONS)}

RULES: Rules = {
    "Gather": partial(_gathering, gather),
    "GatherElements": partial(_gathering, take),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": Rule(_scatter_elements, _REDUCTIONS),
    "ScatterND": Rule(_scatter_nd, _REDUCTIONS),
    "TensorScatter": Rule(_tensor_scatter, {"mode": ("linear", "circular")}),
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
}
