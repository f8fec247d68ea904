"""TOSA's ops that move elements."""

import numpy as np

from rocfuse.datatypes import Array, DType
from rocfuse.dialects import constants
from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.tosa.node import Node, Rules, static_type
from rocfuse.mlir import ir


def _slice(node: Node) -> ir.Value:
    starts = node.extents(node.inputs[1])
    ends = [start + size for start, size in zip(starts, node.result.shape)]
    require(min(starts, default=0) >= 0, "starts before its input does")
    return node.apply("hip.slice", node.x, starts, ends)


def _pad(node: Node) -> ir.Value:
    x, padding, fill = node.inputs
    widths = node.extents(padding)
    return node.apply("hip.pad", x, (*widths[::2], *widths[1::2]), fill)


def _tile(node: Node) -> ir.Value:
    repeats = node.extents(node.inputs[1])
    if all(1 in pair for pair in zip(static_type(node.x).shape, repeats)):
        return node.build.expand(node.x, node.result.shape)
    return node.apply("hip.tile", node.x, repeats)


def _reverse(node: Node) -> ir.Value:
    return node.build.slice(node.x, node["axis"], -1, -node.result.shape[node["axis"]] - 1, -1)


def _rows_at(node: Node, values: ir.Value, indices: ir.Value) -> ir.Value:
    """`values[n, indices[n, w], c]`"""
    batch, count = static_type(indices).shape
    if batch == 1:
        return node.apply("hip.gather", values, node.build.reshape(indices, (count,)), axis=1)
    coordinates = node.build.reshape(indices, (batch, count, 1))
    return node.apply("hip.gather_nd", values, coordinates, batch_dims=1)


def _scatter(node: Node) -> ir.Value:
    """A kernel only gathers, so each row searches the indices for itself. TOSA forbids repeats."""
    (values, indices, updates), build = node.inputs, node.build
    (batch, rows, _), places = node.result.shape, static_type(indices)
    own = constants.create(np.arange(rows, dtype=places.dtype.numpy).reshape(rows, 1))
    is_named = node.apply("hip.equal", build.reshape(indices, (batch, 1, places.shape[1])), own)
    source = node.apply("rocfuse.argmax", build.cast(is_named, DType.I32), axis=2, keepdims=0)
    is_replaced = node.apply("hip.reduce_max", is_named, [2])
    return node.apply("hip.where", is_replaced, _rows_at(node, updates, source), values)


def _resize(node: Node) -> ir.Value:
    x, scale, offset, _ = node.inputs
    ratios, dtype = node.extents(scale), node.result.dtype
    is_nearest = node["mode"] == "NEAREST_NEIGHBOR"
    x = x if is_nearest else node.build.cast(x, dtype.widened)
    for axis, up, down, start in zip((1, 2), ratios[::2], ratios[1::2], node.extents(offset)):
        whole, part = np.divmod(np.arange(node.result.shape[axis]) * down + start, up)
        if is_nearest:
            x = _take(node, x, axis, whole + (2 * part >= up))
            continue
        # Integers are left scaled by `up`.
        weights = np.stack([up - part, part]) / (up if dtype.is_float else 1)
        weights = weights.astype(dtype.widened.numpy).reshape(2, -1, *(1,) * (3 - axis))
        sides = (
            node.apply("hip.mul", _take(node, x, axis, whole + side), constants.create(weight))
            for side, weight in enumerate(weights)
        )
        x = node.apply("hip.add", *sides)
    return node.build.cast(x, dtype)


def _take(node: Node, x: ir.Value, axis: int, places: Array) -> ir.Value:
    inside = places.clip(0, static_type(x).shape[axis] - 1)
    return node.apply("hip.gather", x, constants.create(inside), axis=axis)


RULES: Rules = {
    "const": Node.as_hip_constant,
    "identity": lambda node: node.x,
    "reshape": lambda node: node.build.reshape(node.x, node.result.shape),
    "transpose": lambda node: node.build.transpose(node.x, node["perms"]),
    "concat": lambda node: node.build.concat(node.inputs, node["axis"]),
    "gather": lambda node: _rows_at(node, *node.inputs),
    "slice": _slice,
    "pad": _pad,
    "tile": _tile,
    "reverse": _reverse,
    "scatter": _scatter,
    "resize": _resize,
}
