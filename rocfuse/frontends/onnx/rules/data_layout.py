"""Layout ops whose shapes or bounds come from data.

Kernels work out each extent of the result, by ONNX's rules for negative and excessive values. The
host then reads back the extents alone, which are never negative.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.node import Node
from rocfuse.frontends.vocabulary import operations
from rocfuse.frontends.vocabulary.operations import (
    along,
    axis_of,
    first,
    gather_or_zero,
    iota,
    pad,
    reshape,
    sliced,
)
from rocfuse.frontends.vocabulary.tensors import Operand, Tensor, apply, integers
from rocfuse.types.extents.symbolic import Symbolic, possibly, surely, typical

_LONGEST_STEP = 2**60
"""Longer than any axis, and short enough that no sum with it overflows."""


def where(condition: Tensor, x: Tensor, y: Operand) -> Tensor:
    """Leave out the side that is known not to be taken."""
    if condition.known is not None and not condition.rank:
        return x if condition.known else x.like(y)
    return operations.where(condition, x, y)


def steps_between(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    """The length of a range of integers. A step of 0 is a division by zero, and so an error."""
    is_forward = step > 0
    is_empty = where(is_forward, end <= start, start <= end)
    # A select around the division would spare it from its check.
    span = where(~is_empty, end - start - where(is_forward, step.like(1), -1), 0)
    return span / step + operations.cast(~is_empty, step.dtype)


def reshaped(node: Node) -> Tensor:
    x, given = node.x, node.scalars(1)
    if not node.get("allowzero"):
        for axis, (n, extent) in enumerate(zip(given, x.shape)):
            if n.expressions is None:
                given[axis] = where(n.equals(0), integers(extent), n)
    size, rest = integers(x.size), -_product(given)
    for axis, n in enumerate(given):
        if n.elements is None or n.known == -1:
            given[axis] = where(n.equals(-1) & (rest > 0), size / rest.maximum(1), n)

    known = {axis: n.elements.item() for axis, n in enumerate(given) if n.elements is not None}
    others, most = math.prod(known.values()), x.size if surely(x.size > 0) else None
    is_implied = len(known) == len(given) - 1 and surely(others > 0) and x.size % others == 0
    usual, shape = typical(x.size) // max(typical(others), 1), []
    for axis, n in enumerate(given):
        what = f"extent {axis} of the shape"
        if is_implied and axis not in known:
            node.expect(n, x.size // others, what)
            shape.append(x.size // others)
        else:
            shape.append(node.read_back(n, what, most=most, typical=usual))
            usual = usual if axis in known else 1
    if not is_implied:
        node.expect(_product(given), x.size, "the number of elements in the shape")
    return reshape(first(reshape(x, [x.size]), 0, math.prod(shape)), shape)


def _product(factors: Sequence[Tensor]) -> Tensor:
    return reduce(operator.mul, factors)


def expanded_shape(node: Node) -> list[int]:
    """The shape that `Expand` is given, where a 1 from data has become the input's own extent."""
    given = node.scalars(1)
    own = ((1,) * len(given) + node.x.shape)[-len(given) :]
    for axis, (n, extent) in enumerate(zip(given, own)):
        if n.elements is None and possibly(extent != 1):
            given[axis] = where(n.equals(1), integers(extent), n)
            if not isinstance(extent, Symbolic):
                node.expect(given[axis], extent, f"extent {axis} of the shape")
                given[axis] = integers(extent)
    return node.read_back_all(given, "the shape")


def broadcast(node: Node) -> Node:
    """The node with its inputs stretched along each axis where data may leave an extent of 1."""
    inputs = node.tensors()
    for back in range(1, max(x.rank for x in inputs) + 1):
        extents = (x.shape[-back] for x in inputs if x.rank >= back)
        distinct = [n for n in dict.fromkeys(extents) if possibly(n != 1)]
        if len(distinct) < 2 or not any(map(node.read_backs.may_turn_out_one, distinct)):
            continue
        whole = reduce(partial(node.read_backs.broadcast, name=node.label), distinct)
        for number, x in enumerate(inputs):
            if x.rank >= back and x.shape[-back] not in (1, whole):
                inputs[number] = gather_or_zero(x, iota(whole), x.rank - back)
    return replace(node, inputs=[*inputs])


def slice_axis(
    node: Node, x: Tensor, axis: int, start: Tensor, end: Tensor, step: Tensor
) -> Tensor:
    extent = x.shape[axis]
    step = step.minimum(_LONGEST_STEP).maximum(-_LONGEST_STEP)
    is_forward = step > 0
    last = where(is_forward, integers(extent), extent - 1)
    # To onnxruntime the highest integer is the far end of a backward slice.
    is_far = ~is_forward & (end.equals(2**31 - 1) | end.equals(2**63 - 1))
    start, end = (where(n < 0, n + extent, n) for n in (start, end))
    start = start.maximum(0).minimum(last)
    end = where(is_far, integers(-1), end).maximum(where(is_forward, integers(0), -1)).minimum(last)
    what = f"the length of the slice of axis {axis}"
    count = node.read_back(steps_between(start, end, step), what, most=extent)
    return _strided(x, axis, start, step, count)


def _strided(x: Tensor, axis: int, start: Tensor, step: Tensor, count: int) -> Tensor:
    if start.elements is not None and step.known is not None and step.known > 0:
        bounds = [start.elements.item()], [x.shape[axis]]
        return first(sliced(x, *bounds, [axis], [int(step.known)]), axis, count)
    return gather_or_zero(x, start + iota(count) * step, axis)


def split(node: Node, axis: int) -> list[Tensor]:
    x, sizes = node.x, node.scalars(1)
    counts = node.read_back_all(sizes, "the split", most=x.shape[axis])
    node.expect(reduce(operator.add, sizes), x.shape[axis], "the sum of the split")
    starts = (integers(sum(counts[:number])) for number in range(len(counts)))
    return [_strided(x, axis, start, integers(1), n) for start, n in zip(starts, counts)]


def padded(node: Node, axes: Sequence[int], fill: Tensor) -> Tensor:
    x, widths = node.x, node.scalars(1)
    require(len(widths) == 2 * len(axes), f"has {len(widths)} pads for {x.type}")
    for axis, lead, trail in zip(axes, widths, widths[len(axes) :]):
        if not (lead.known == 0 and trail.known == 0):
            x = _pad_axis(node, x, axis_of(x, axis), lead, trail, fill)
    return x


def _pad_axis(
    node: Node, x: Tensor, axis: int, lead: Tensor, trail: Tensor, fill: Tensor
) -> Tensor:
    extent, mode = x.shape[axis], node["mode"]
    what = f"the padded extent of axis {axis}"
    count = node.read_back(lead + trail + extent, what, typical=typical(extent))
    if mode == "constant" and lead.elements is not None:
        return pad(x, axis, lead.elements.item(), count - extent - lead.elements.item(), fill)
    # What is cropped away is not there to be mirrored or repeated.
    start = (-lead).maximum(0)
    kept, place = trail.minimum(0) + extent - start, iota(count) - lead.maximum(0)
    if mode == "constant":
        is_inside = along((place >= 0) & (place < kept), axis, x.rank)
        return where(is_inside, gather_or_zero(x, place + start, axis), reshape(fill, ()))
    is_starved = (kept < 1) & (lead + trail + extent > 0)
    node.expect(is_starved, 0, f"whether nothing is left of axis {axis} to {mode}-pad")
    if mode == "edge":
        place = place.minimum(kept - 1).maximum(0)
    elif mode == "wrap":
        place = apply("hip.mod", place, kept.maximum(1))
    else:
        phase = apply("hip.mod", place, (kept * 2 - 2).maximum(1))
        place = phase.minimum(kept * 2 - 2 - phase)
    return gather_or_zero(x, place + start, axis)
