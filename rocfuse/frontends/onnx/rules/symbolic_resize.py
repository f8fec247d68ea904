"""Resize along an axis whose extent depends on a symbol, so that kernels work out the places."""

import math
from collections.abc import Collection
from fractions import Fraction
from functools import cache, reduce

import numpy as np

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.onnx.node import Node
from rocfuse.frontends.onnx.rules.resize_places import (
    ResizedAxis,
    nearest,
    places_of,
    rounding_of,
    split,
    transform_of,
)
from rocfuse.frontends.vocabulary.operations import (
    along,
    axis_of,
    cast,
    gather,
    iota,
    repeat,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.shape_folding import less
from rocfuse.frontends.vocabulary.tensors import Tensor, integers
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import content, surely, symbols_in
from rocfuse.types.extents.values import call

_DIGITS = 24
"""Of an f32."""
_LARGEST_DENOMINATOR = 2**12
_LEAST_USEFUL_RANGE = 2**20
_CHUNK = 2**16
_ROUNDED = "scales an extent that f32 would round"


def sizes_of(node: Node) -> list[int]:
    """They are read back from data only if `resize` can then take the open extents."""
    needs_fixed = (
        node["mode"] == "cubic"
        or node.get("antialias")
        or transform_of(node) == "tf_crop_and_resize"
        or node.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    )
    return node.required_integers(3) if needs_fixed else node.extents(3)


def open_axes(node: Node) -> dict[int, ResizedAxis]:
    """The resized axes that depend on a symbol, by number."""
    x = node.x
    numbers = [axis_of(x, axis) for axis in node.get("axes") or range(x.rank)]
    old = [x.shape[axis] for axis in numbers]
    if node.has(3) and node.input(3).size:
        sizes = sizes_of(node)
        if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            require_fixed([*old, *sizes], "an aspect ratio")
        return {
            axis: ResizedAxis(axis, n, new, _whole_ratio(new, n))
            for axis, n, new in zip(numbers, old, sizes)
            if symbols_in(n, new)
        }
    if not symbols_in(*old):
        return {}
    given = node.get("scales") or node.constant(2 if node.version >= 11 else 1)
    return {
        axis: ResizedAxis(axis, n, scaled_extent(n, scale), scale)
        for axis, n, scale in zip(numbers, old, np.ravel(given).astype(np.float32).tolist())
        if symbols_in(n)
    }


def _whole_ratio(new: int, old: int) -> float | None:
    return None if old == 0 or symbols_in(new // old, new % old) or new % old else new // old


def scaled_extent(extent: int, scale: float) -> int:
    """The floor of their product, once that is rounded to f32.

    A plain fraction is used if it gives the same, since more can be proved of it: 600n scaled by
    the f32 nearest to 1/300 is 2n.
    """
    require(0 < scale < math.inf, f"cannot scale {extent} by {scale:g}")
    if scale.is_integer():
        return extent * int(scale)
    simple = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    if (most := _agrees_up_to(scale, simple, content(extent))) >= _LEAST_USEFUL_RANGE:
        require(extent <= most, _ROUNDED)
        up, down = simple.as_integer_ratio()
        return extent * up // down
    numerator, denominator = scale.as_integer_ratio()
    require(extent <= min(2**_DIGITS, int(2 ** (_DIGITS - 1) / scale)), _ROUNDED)
    require(denominator < 2**62, f"cannot scale {extent} by as little as {scale:g}")
    # The product is rounded up to the next integer if it falls short by at most half an ulp.
    below: int = extent * numerator // denominator
    shortfall = denominator - extent * numerator % denominator
    half_ulp = call("log2", below + 1) - _DIGITS - 1 + call("log2", denominator)
    return below + less(call("log2", shortfall), half_ulp + 1)


@cache
def _agrees_up_to(scale: float, fraction: Fraction, step: int) -> int:
    """The extent up to which both scale every multiple of `step` to the same length."""
    for start in range(0, 2**_DIGITS + 1, step * _CHUNK):
        extents = np.arange(start, min(start + step * _CHUNK, 2**_DIGITS + 1), step)
        rounded = (extents.astype(np.float32) * np.float32(scale)).astype(np.int64)
        differing = extents[rounded != extents * fraction.numerator // fraction.denominator]
        if differing.size:
            return int(differing[0]) - 1
    return 1 << _DIGITS


def resize(node: Node, x: Tensor, axis: ResizedAxis) -> Tensor:
    mode, transform = node["mode"], transform_of(node)
    refusal = f"is not supported over the open extent {axis.old} with"
    is_cropped = transform == "tf_crop_and_resize"
    require(not is_cropped, f"{refusal} coordinate_transformation_mode = {transform!r}")
    if axis.scale == 1:
        return x
    require(mode != "cubic", f"{refusal} mode = 'cubic'")
    require(not node.get("antialias"), f"{refusal} antialias")
    if mode != "nearest":
        return _linear(widened(x), axis, places_of(node, axis))
    rounding = rounding_of(node, axis)
    is_centred = transform in ("half_pixel", "pytorch_half_pixel")
    repeats = (is_centred and "round" in rounding) or (transform, rounding) == (
        "asymmetric",
        "floor",
    )
    if repeats and axis.scale is not None and axis.scale % 1 == 0:
        return repeat(x, axis.number, int(axis.scale))
    return gather(x, nearest(node, axis, places_of(node, axis)), axis.number)


def _linear(x: Tensor, axis: ResizedAxis, places: Tensor) -> Tensor:
    below, fraction = split(axis, places)
    # Where the weight is 0 the same element is read twice, which keeps the index in range.
    above = below + cast(fraction > 0, DType.I64)
    weight = along(cast(fraction, x.dtype), axis.number, x.rank)
    return gather(x, below, axis.number) * (1 - weight) + gather(x, above, axis.number) * weight


def unless_shape_is_kept(given: Tensor, resized: Tensor, axes: Collection[ResizedAxis]) -> Tensor:
    """onnxruntime copies an input that is too small for a scale such as 1.1 to change its shape."""
    scaled = [axis for axis in axes if axis.scale != 1]
    if not scaled or not all(axis.scale and 1 < axis.scale < 2 for axis in scaled):
        return resized
    if any(surely(axis.new > axis.old) for axis in scaled):
        return resized
    for axis in scaled:
        given = gather(given, iota(axis.new), axis.number)
    is_kept = reduce(Tensor.__and__, (integers(axis.new).equals(axis.old) for axis in scaled))
    return where(is_kept, given, resized)
