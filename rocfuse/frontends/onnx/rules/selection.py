"""Ops that select some elements, and whose results may have a size that depends on the data."""

import math
from functools import partial

import numpy as np

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    concat,
    gather,
    in_range,
    narrow,
    reduce,
    reshape,
    take,
    transpose,
    unsqueeze,
    where,
)
from rocfuse.frontends.vocabulary.ordering import sort
from rocfuse.frontends.vocabulary.selection import (
    ReadCount,
    coordinates,
    distinct_rows,
    picked,
    select,
    suppress_non_maxima,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import Array, DType
from rocfuse.types.extents.symbolic import greatest, least, surely, symbols_in


def _counter(node: Node, most: int) -> ReadCount:
    return partial(node.read_back, what="the number of selected elements", most=most)


def _place_of_least(x: Tensor, axis: int) -> Tensor:
    """Unlike `rocfuse.argmin`, it picks a NaN only if there is nothing else."""
    if not x.dtype.is_float:
        return apply("rocfuse.argmin", x, axis=axis)
    lowest = reduce("min", where(apply("hip.isnan", x), math.inf, x), [axis])
    return apply("rocfuse.argmax", cast(x.equals(lowest), DType.UI8), axis=axis)


def _top_k(node: Node) -> list[Tensor]:
    """NaN is above every number, as in onnxruntime and PyTorch."""
    x, largest = node.x, node.get("largest", 1)
    axis = axis_of(x, node["axis"])
    length = x.shape[axis]
    if node.is_data(1):
        k = least(node.read_back(in_range(node.input(1), 0, length, "k"), "k", most=length), length)
    else:
        k = node["k"] if node.version < 10 else node.extent(1)
    require(0 <= k <= length, f"cannot take {k} of {length} elements")
    if k == 1:
        best = apply("rocfuse.argmax", x, axis=axis) if largest else _place_of_least(x, axis)
        return [take(x, best, axis), best]
    return list(sort(x, axis, bool(largest), k))


def _known_mask(node: Node, number: int) -> Array | None:
    """The input, if the compiler knows it and can afford to search it."""
    x = node.input(number)
    return node.initializers.folded(x).known if surely(x.size <= 16 * MOST_ELEMENTS) else None


def _non_zero(node: Node) -> Tensor:
    if (known := _known_mask(node, 0)) is not None:
        return integers(np.argwhere(np.atleast_1d(known) != 0).T)
    selected = select(cast(node.x, DType.I1), _counter(node, node.x.size))
    result = concat([unsqueeze(x, 0) for x in coordinates(selected.places, node.x.shape)], 0)
    node.scope.selections[result] = selected
    return result


def _compress(node: Node) -> Tensor:
    """onnxruntime ignores the part of a condition that is longer than the axis."""
    x = node.x if "axis" in node.attributes else reshape(node.x, [node.x.size])
    axis, mask = axis_of(x, node.get("axis", 0)), node.input(1)
    length = x.shape[axis]
    if (known := _known_mask(node, 1)) is None:
        mask = narrow(reshape(cast(mask, DType.I1), [mask.size]), 0, 0, length)
        return picked(x, select(mask, _counter(node, mask.size)).places, axis)
    kept = np.flatnonzero(known)
    kept = kept if symbols_in(length) else kept[kept < length]
    if kept.size and node.is_certain:
        require(int(kept[-1]) < length, f"has an index outside an axis of {length} elements")
    return gather(x, integers(kept), axis, "signed")


def _unique(node: Node) -> list[Tensor]:
    x = node.x if "axis" in node.attributes else reshape(node.x, [node.x.size])
    axis = axis_of(x, node.get("axis", 0))
    others = [n for n in range(x.rank) if n != axis]
    shape = x.shape[axis], math.prod(x.shape[n] for n in others)
    rows = reshape(transpose(x, [axis, *others]), shape)
    found = distinct_rows(rows, bool(node["sorted"]), _counter(node, shape[0]))
    return [picked(x, found.firsts, axis), *found]


def _edges(boxes: Tensor, is_centred: bool) -> Tensor:
    """The two low edges of each box, and then the two high ones."""
    first, second = narrow(boxes, 2, 0, 2), narrow(boxes, 2, 2, 2)
    if is_centred:
        return concat([first - second / 2, first + second / 2], 2)
    return concat([first.minimum(second), first.maximum(second)], 2)


def _non_max_suppression(node: Node) -> Tensor:
    boxes, scores = node.x, node.input(1)
    complaint = f"cannot take the boxes {boxes.type} with the scores {scores.type}"
    require(scores.rank == 3, complaint)
    batch, classes, count = scores.shape
    require_equal((batch, count, 4), boxes.shape, complaint)

    def scalar(number: int, dtype: DType) -> Tensor:
        given = node.input(number) if node.has(number) else constant(0, dtype)
        require_equal([given.size], [1], f"needs one value for input {number}, not {given.type}")
        return reshape(cast(given, dtype), ())

    most, overlap = scalar(2, DType.I64), scalar(3, DType.F32)
    if overlap.known is not None:
        require(0 <= overlap.known <= 1, f"has an iou_threshold of {overlap.known}, not 0 to 1")
    each = count if most.elements is None else least(count, greatest(most.elements.item(), 0))
    if scores.size == 0 or each == 0:
        return integers(np.zeros((0, 3)))
    least_score = scalar(4, scores.dtype) if node.has(4) else None
    edges, counter = _edges(boxes, node["center_point_box"]), _counter(node, batch * classes * each)
    return suppress_non_maxima(edges, scores, most, overlap, least_score, counter)


RULES: Rules = {
    "TopK": _top_k,
    "NonZero": _non_zero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": Rule(_non_max_suppression, {"center_point_box": (0, 1)}),
}
