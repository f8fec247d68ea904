"""Ops that move elements to places known when compiling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from rocfuse.dialects.ops.rules import axis_in, broadcast, require, require_equal
from rocfuse.frontends.conditions import never_negative
from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules import data_layout
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    concat,
    expand,
    in_bytes,
    narrow,
    positions,
    reshape,
    sliced,
    transpose,
    where,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers, listed
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import NotFixed, Symbolic, least, possibly, surely, symbols_in

_HIGHEST = (2**31 - 1, 2**63 - 1)
_LOWEST = (-(2**31), 1 - 2**63, -(2**63))


def _reshape(node: Node) -> Tensor:
    if node.is_data(1):
        return data_layout.reshaped(node)
    x, shape = node.x, node.required_integers(1)
    if not node.get("allowzero"):
        require(0 not in shape[x.rank :], f"copies an extent that {x.type} does not have")
        shape = [x.shape[axis] if n == 0 else n for axis, n in enumerate(shape)]
    rest = -math.prod(shape)
    if shape.count(-1) == 1 and possibly(rest > 0) and possibly(x.size % rest <= 0):
        shape[shape.index(-1)] = x.size // rest
    return reshape(x, shape)


def _flatten(node: Node) -> Tensor:
    x = node.x
    axis = x.rank if node["axis"] == x.rank else axis_of(x, node["axis"])
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: Node) -> Tensor:
    x, given = node.x, node.integers(1, "axes")
    if not given:
        for n in x.shape:
            if isinstance(n, Symbolic) and possibly(n <= 1) and possibly(n >= 1):
                complaint = f"has no axes, so its rank depends on whether {n} is 1"
                raise NotFixed(complaint, symbols=symbols_in(n))
        return reshape(x, [extent for extent in x.shape if possibly(extent != 1)])
    axes = {axis_of(x, axis) for axis in given}
    dropped = [x.shape[axis] for axis in axes]
    require_equal(dropped, [1] * len(axes), f"cannot drop axes {given} of {x.type}")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def _unsqueeze(node: Node) -> Tensor:
    x, given = node.x, node.integers(1, "axes") or []
    rank = x.rank + len(given)
    axes = {axis_in(axis, rank) for axis in given}
    require(len(axes) == len(given), f"has the repeated axes {given}")
    extents = iter(x.shape)
    return reshape(x, [1 if axis in axes else next(extents) for axis in range(rank)])


def _expand(node: Node) -> Tensor:
    shape = data_layout.expanded_shape(node) if node.is_data(1) else node.required_integers(1)
    return expand(node.x, broadcast([node.x.shape, never_negative(shape)]))


def _tile(node: Node) -> Tensor:
    tiled = apply("hip.tile", node.x, integers(node.extents(1)))
    return node.x if tiled.shape == node.x.shape else tiled


def _slice(node: Node) -> Tensor:
    if node.is_data(1, 2, 4):
        return _slice_by_data(node)
    starts, ends = node.integers(1, "starts") or [], node.integers(2, "ends") or []
    axes = node.integers(3, "axes") or range(len(starts))
    return _sliced(node.x, starts, ends, axes, node.integers(4) or [1] * len(starts))


def _slice_by_data(node: Node) -> Tensor:
    x, starts, ends = node.x, node.scalars(1), node.scalars(2)
    axes = [axis_of(x, axis) for axis in node.integers(3) or range(len(starts))]
    steps = node.scalars(4) if node.has(4) else [integers(1)] * len(starts)
    is_even = len(starts) == len(ends) == len(steps) == len(axes) == len(set(axes))
    require(is_even, "needs one start, end and step for each of its axes, and no axis twice")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        known = [n.elements.item() for n in (start, end, step) if n.elements is not None]
        if len(known) == 3:
            x = _sliced(x, known[:1], known[1:2], [axis], known[2:])
        else:
            x = data_layout.slice_axis(node, x, axis, start, end, step)
    return x


def _sliced(
    x: Tensor, starts: list[int], ends: list[int], axes: Sequence[int], steps: list[int]
) -> Tensor:
    for n, (axis, end, step) in enumerate(zip(axes, ends, steps)):
        # Exporters write these for "to the end", which a product of symbols could lie beyond.
        # To onnxruntime the highest is the far end of a backward slice too.
        extent = x.shape[axis_of(x, axis)]
        if end in _HIGHEST and surely(step > 0) and isinstance(extent, Symbolic):
            ends[n] = extent
        elif end in _HIGHEST + _LOWEST and surely(step < 0):
            ends[n] = -extent - 1
    return sliced(x, starts, ends, axes, steps)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    complaint = f"cannot split {x.shape[axis]} elements into {listed(sizes)}"
    require_equal([x.shape[axis]], [sum(sizes)], complaint)
    for size in sizes:
        require(size >= 0, complaint)
    return [narrow(x, axis, start, n) for start, n in zip(accumulate(sizes, initial=0), sizes)]


def _split(node: Node) -> list[Tensor]:
    x, axis, count = node.x, axis_of(node.x, node["axis"]), len(node.output_names)
    require(0 < count == node.get("num_outputs", count), "has the wrong number of outputs")
    if node.is_data(1):
        return data_layout.split(node, axis)
    extent = x.shape[axis]
    most = -(-extent // count)
    ends = [least(most * part, extent) for part in range(count)] + [extent]
    even = [end - start for start, end in pairwise(ends)]
    return split(x, axis, node.integers(1, "split") or even)


def _pad(node: Node) -> Tensor:
    x, mode = node.x, node["mode"]
    axes = node.required_integers(3) if node.has(3) else range(x.rank)
    fill = x.like(node.optional(2) or node.get("value", 0))
    if node.is_data(1):
        return data_layout.padded(node, axes, fill)
    pads = node.integers(1, "pads") or []
    require(len(pads) == 2 * len(axes), f"has {len(pads)} pads for {x.type}")
    widths = [0] * (2 * x.rank)
    for axis, lead, trail in zip(axes, pads, pads[len(pads) // 2 :]):
        widths[axis_of(x, axis)], widths[axis_of(x, axis) + x.rank] = lead, trail
    if all(width == 0 for width in widths):
        return x
    is_zero = fill.known is not None and fill.size == 1 and not any(fill.known.tobytes())
    has_fill = mode == "constant" and not is_zero
    return apply("hip.pad", x, integers(widths), fill if has_fill else None, mode=mode)


def _image(node: Node) -> tuple[int, ...]:
    require(node.x.rank == 4, f"needs an input of rank 4, not {node.x.type}")
    require(node["blocksize"] >= 1, "needs a positive blocksize")
    return (*node.x.shape, node["blocksize"])


def _depth_to_space(node: Node) -> Tensor:
    n, channels, h, w, block = _image(node)
    c = channels // block**2
    if node.get("mode") == "CRD":
        blocks = transpose(reshape(node.x, (n, c, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        blocks = transpose(reshape(node.x, (n, block, block, c, h, w)), (0, 3, 4, 1, 5, 2))
    return reshape(blocks, (n, c, h * block, w * block))


def _space_to_depth(node: Node) -> Tensor:
    n, c, h, w, block = _image(node)
    blocks = reshape(node.x, (n, c, h // block, block, w // block, block))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return reshape(transpose(blocks, order), (n, c * block**2, h // block, w // block))


def trilu(node: Node) -> Tensor:
    x = node.x
    require(x.rank >= 2, f"needs matrices, not {x.type}")
    k = reshape(cast(node.optional(1) or integers(0), DType.I64), ())
    k = k.minimum(2**62) if k.expressions is None else k  # so that the sum cannot overflow
    rows, columns = positions(x, -2) + k, positions(x, -1)
    return where(columns >= rows if node["upper"] else columns <= rows, x, 0)


_BLOCK_ORDERS = {"mode": ("DCR", "CRD")}


def _transpose(node: Node) -> Tensor:
    return transpose(node.x, node.get("perm", range(node.x.rank)[::-1]))


def _of_any_width(move: Callable[[Node], Tensor]) -> Callable[[Node], Tensor]:
    """Sub-byte integers are moved as bytes."""

    def convert(node: Node) -> Tensor:
        return cast(move(replace(node, inputs=[in_bytes(node.x), *node.inputs[1:]])), node.x.dtype)

    return convert


RULES: Rules = {
    "Reshape": _of_any_width(_reshape),
    "Flatten": _of_any_width(_flatten),
    "Squeeze": _of_any_width(_squeeze),
    "Unsqueeze": _of_any_width(_unsqueeze),
    "Transpose": _of_any_width(_transpose),
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda node: concat(node.tensors(), node["axis"]),
    "Pad": Rule(_pad, {"mode": ("constant", "reflect", "edge", "wrap")}),
    "DepthToSpace": Rule(_depth_to_space, _BLOCK_ORDERS),
    "SpaceToDepth": Rule(_space_to_depth, _BLOCK_ORDERS),
    "Trilu": trilu,
}
