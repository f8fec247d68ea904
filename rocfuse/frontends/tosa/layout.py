"""TOSA's ops that move elements."""

import math

import numpy as np

from rocfuse.dialects import constants
from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.tosa.node import Rules, TosaNode, static_type
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import in_range, unsqueeze
from rocfuse.frontends.vocabulary.scattering import scatter
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.types.datatypes import Array
from rocfuse.types.extents.symbolic import possibly

_INFERRED = -1
"""In a shape operand, this stands for the extent that the input leaves."""


def _reshape(node: TosaNode) -> ir.Value:
    shape, size = node.extents(node.inputs[1]), static_type(node.x).size
    others = math.prod(n for n in shape if possibly(n != _INFERRED))
    is_decided = shape.count(_INFERRED) <= possibly(others != 0)
    require(is_decided, "has an extent that its input does not decide")
    return node.build.reshape(node.x, [size // others if n == _INFERRED else n for n in shape])


def _slice(node: TosaNode) -> ir.Value:
    starts, sizes, shape = *map(node.extents, node.inputs[1:]), static_type(node.x).shape
    ends = [n if size == _INFERRED else at + size for at, size, n in zip(starts, sizes, shape)]
    for start, end, extent in zip(starts, ends, shape):
        require(start >= 0, "starts before its input does")
        require(start <= extent, "starts after its input ends")
        require(end <= extent, "ends after its input does")
    return node.apply("hip.slice", node.x, starts, ends)


def _pad(node: TosaNode) -> ir.Value:
    x, padding, fill = node.inputs
    widths = node.extents(padding)
    require(min(widths, default=0) >= 0, "has a negative width, which in TOSA is no crop")
    return node.apply("hip.pad", x, (*widths[::2], *widths[1::2]), fill)


def _tile(node: TosaNode) -> ir.Value:
    shape, repeats = static_type(node.x).shape, node.extents(node.inputs[1])
    require(_INFERRED not in repeats, "does not say how often it repeats its input")
    if all(1 in pair for pair in zip(shape, repeats)):
        return node.build.expand(node.x, [n * times for n, times in zip(shape, repeats)])
    return node.apply("hip.tile", node.x, repeats)


def _reverse(node: TosaNode) -> ir.Value:
    extent = static_type(node.x).shape[node["axis"]]
    return node.build.slice(node.x, node["axis"], -1, -extent - 1, -1)


def _gather(node: TosaNode) -> ir.Value:
    """`values[n, indices[n, w], c]`"""
    values, indices = node.inputs
    batch, count = static_type(indices).shape
    if batch == 1:
        places = node.build.reshape(indices, (count,))
        return node.apply("hip.gather", values, places, axis=1)
    coordinates = node.build.reshape(indices, (batch, count, 1))
    return node.apply("hip.gather_nd", values, coordinates, batch_dims=1)


def _scatter(node: TosaNode) -> ir.Value:
    arguments = {Tensor(static_type(value)): value for value in node.inputs}
    values, indices, updates = arguments
    places = unsqueeze(in_range(indices, 0, values.shape[1] - 1), 2)
    return emit(node.build, arguments, [scatter(values, places, updates, 1, "none")])[0]


def _resize(node: TosaNode) -> ir.Value:
    x, scale, offset, border = node.inputs
    require_fixed(static_type(x).shape[1:3], "an image size")
    ratios, dtype = node.extents(scale), node.dtype
    is_nearest = node["mode"] == "NEAREST_NEIGHBOR"
    x = x if is_nearest else node.build.cast(x, dtype.widened)
    steps = zip((1, 2), ratios[::2], ratios[1::2], node.extents(offset), node.extents(border))
    for axis, up, down, start, beyond in steps:
        end = (static_type(x).shape[axis] - 1) * up + beyond
        whole, part = np.divmod(np.arange(start, end + 1, down), up)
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


def _take(node: TosaNode, x: ir.Value, axis: int, places: Array) -> ir.Value:
    inside = places.clip(0, static_type(x).shape[axis] - 1)
    return node.apply("hip.gather", x, constants.create(inside), axis=axis)


RULES: Rules = {
    "const": TosaNode.as_hip_constant,
    "identity": lambda node: node.x,
    "reshape": _reshape,
    "transpose": lambda node: node.build.transpose(node.x, node["perms"]),
    "concat": lambda node: node.build.concat(node.inputs, node["axis"]),
    "gather": _gather,
    "slice": _slice,
    "pad": _pad,
    "tile": _tile,
    "reverse": _reverse,
    "scatter": _scatter,
    "resize": _resize,
}
