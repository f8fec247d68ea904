"""Resize, whose sampling places are worked out when compiling, and GridSample, whose are not."""

import functools
import itertools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.onnx.node import Node, Rule, Rules, in_f32
from rocfuse.frontends.onnx.rules import symbolic_resize
from rocfuse.frontends.onnx.rules.resize_places import (
    COORDINATES,
    ROUNDINGS,
    ResizedAxis,
    nearest,
    places_of,
    transform_of,
)
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    along,
    axis_of,
    cast,
    expand,
    gather,
    narrow,
    reduce,
    repeat,
    reshape,
    take,
    transpose,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import Array, DType
from rocfuse.types.extents.symbolic import greatest

_MOST_UNROLLED_TAPS = 4
_CUBIC_COEFFICIENT = -0.75


def _resized_axes(node: Node, symbolic: Collection[int]) -> list[ResizedAxis]:
    """Describe every axis except the `symbolic` ones."""
    x = node.x
    numbers = [axis_of(x, axis) for axis in node.get("axes") or range(x.rank)]
    is_fixed = np.array([axis not in symbolic for axis in numbers])
    old = np.array([1 if axis in symbolic else x.shape[axis] for axis in numbers])
    is_cropped = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    has_region = is_cropped and node.has(1) and node.input(1).size
    region = node.constant(1).astype(float) if has_region else np.repeat([0.0, 1.0], len(old))
    require(region.shape == (2 * len(old),), f"needs {2 * len(old)} values for 'roi'")
    if node.has(3) and node.input(3).size:
        sizes = symbolic_resize.sizes_of(node)
        require(len(sizes) == len(old), f"needs {len(old)} sizes")
        exact = np.array([n if fixed else 1 for n, fixed in zip(sizes, is_fixed)], float)
        if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            require(old.all(), f"cannot keep the aspect ratio of the empty {x.type}")
            exact = old * (min if policy == "not_larger" else max)(exact / old)
        new = np.floor(exact + 0.5)
    else:
        scales = node.get("scales") or node.constant(2 if node.version >= 11 else 1)
        require(np.shape(scales) == old.shape, f"needs {len(old)} scales")
        exact = old * np.where(is_fixed, np.asarray(scales, float), 1)
        # In f32, as runtimes do it: 10 * 0.7f is then 7, not just under.
        new = np.floor(exact.astype(np.float32))
    require(((new >= 0) & (new <= MOST_ELEMENTS)).all(), f"cannot resize to {new.tolist()}")
    require((old > 0)[new > 0].all(), f"cannot resize the empty {x.type} to {new.tolist()}")
    factors = np.where(old > 0, exact / np.maximum(old, 1), 1).astype(np.float32).tolist()
    columns = numbers, old.tolist(), map(int, new), factors, region, region[len(old) :]
    return list(itertools.compress(itertools.starmap(ResizedAxis, zip(*columns)), is_fixed))


def _nearest(node: Node, x: Tensor, axis: ResizedAxis, places: Array) -> Tensor:
    indices = nearest(node, axis, constant(places, DType.F32)).known
    assert indices is not None
    times = axis.new // axis.old
    if np.array_equal(indices, np.arange(axis.old).repeat(times)):
        return repeat(x, axis.number, times)
    return gather(x, integers(indices), axis.number)


def _cubic_near(distance: Any, a: float) -> Any:
    """The cubic convolution kernel at distances up to 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _taps(node: Node, axis: ResizedAxis, places: Array) -> tuple[Array, Array]:
    """The neighbours of each place and their weights, a row to a place."""
    stretch = max(1 / (axis.scale or 1), 1) if node.get("antialias") else 1
    is_cubic = node["mode"] == "cubic"
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    require(reach * axis.new <= 4 * MOST_ELEMENTS, "has too wide a filter")
    indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(indices - places[:, None]) / stretch
    weights = np.maximum(1 - distance, 0)
    if is_cubic:
        a = node.get("cubic_coeff_a", _CUBIC_COEFFICIENT)
        pieces = _cubic_near(distance, a), _cubic_far(distance, a)
        weights = np.select([distance <= 1, distance < 2], pieces)
    if node.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.old)
    totals = weights.sum(1, keepdims=True)
    weights /= np.where(totals == 0, 1, totals)
    used = weights.any(0) if weights.any() else slice(1)
    return np.clip(indices, 0, axis.old - 1)[:, used], weights[:, used]


def _interpolate(node: Node, x: Tensor, axis: ResizedAxis, places: Array) -> Tensor:
    indices, weights = _taps(node, axis, places)
    x, number = widened(x), axis.number
    if indices.shape[1] > _MOST_UNROLLED_TAPS:
        shaped = weights.reshape(weights.shape + (1,) * (x.rank - 1 - number))
        terms = gather(x, integers(indices), number) * constant(shaped, x.dtype)
        return reduce("sum", terms, [number + 1], keep=False)
    products = (
        gather(x, integers(tap), number) * along(constant(weight, x.dtype), number, x.rank)
        for tap, weight in zip(indices.T, weights.T)
    )
    return functools.reduce(Tensor.__add__, products)


def _resize(node: Node) -> Tensor:
    x, transform = node.x, transform_of(node)
    resample = _nearest if node["mode"] == "nearest" else _interpolate
    outside, symbolic = [], symbolic_resize.open_axes(node)
    axes, is_cropped = _resized_axes(node, symbolic), transform == "tf_crop_and_resize"
    if not is_cropped:
        # As in onnxruntime, a scale of 1 changes nothing, and nor do scales that keep the shape.
        axes = [axis for axis in axes if axis.scale != 1]
        keeps_open_axes = all(axis.new == axis.old for axis in symbolic.values())
        if keeps_open_axes and all(axis.new == axis.old for axis in axes):
            return x
    if resample is _interpolate and not x.dtype.is_float:
        require(not x.dtype.is_bool, "can only resize booleans by the nearest element")
        x = cast(x, DType.F32 if x.dtype.bits <= 16 else DType.F64)
    # Shrinking first leaves less to do for the other axes.
    for axis in sorted(axes, key=lambda axis: axis.new / max(axis.old, 1)):
        if axis.new == 0:
            x = narrow(x, axis.number, 0, 0)
            continue
        known = places_of(node, axis).known
        assert known is not None
        places = known.astype(float)
        require(np.isfinite(places).all(), "has a region of interest that is not finite")
        if not np.array_equal(places, np.arange(axis.old)):
            x = resample(node, x, axis, places)
        stray = (places < 0) | (places > axis.old - 1)
        if is_cropped and stray.any():
            outside.append(along(constant(stray), axis.number, x.rank))
    for axis in symbolic.values():
        x = symbolic_resize.resize(node, x, axis)
    if outside:
        x = where(functools.reduce(Tensor.__or__, outside), node["extrapolation_value"], x)
    if x.dtype.is_float and not node.x.dtype.is_float:
        x = apply("hip.round", x) if node.get("antialias") else _nudged(x)
    x = cast(x, node.x.dtype)
    if symbolic and all(axis.new == axis.old for axis in axes):
        return symbolic_resize.unless_shape_is_kept(node.x, x, symbolic.values())
    return x


def _nudged(x: Tensor) -> Tensor:
    """onnxruntime truncates, and a sum that falls just short of a whole number must not lose 1."""
    return x * (1 + 8 * float(np.finfo(x.dtype.numpy).eps))


def _reflected(x: Tensor, low: float, span: int) -> Tensor:
    phase = apply("hip.mod", abs(x - low), x.like(2 * span), fmod=1)
    return x.like(span) - abs(phase - span) + low


def _grid_taps(node: Node, coordinate: Tensor, extent: int) -> list[tuple[Tensor, Tensor]]:
    """The places along one axis that a sample reads, and their weights. Some may lie outside."""
    is_aligned, padding, mode = node["align_corners"], node["padding_mode"], node["mode"]
    margin = 0 if is_aligned else 0.5

    def brought_inside(place: Tensor) -> Tensor:
        if padding == "reflection":
            place = _reflected(place, -margin, greatest(extent - 1, 1) if is_aligned else extent)
        return place if padding == "zeros" else place.maximum(0).minimum(extent - 1)

    if is_aligned:
        place = (coordinate + 1) / 2 * (extent - 1)
    else:
        place = ((coordinate + 1) * extent - 1) / 2
    if mode == "nearest":
        return [(apply("hip.round", brought_inside(place)), place.like(1))]
    is_cubic = mode.endswith("cubic")
    place = place if is_cubic else brought_inside(place)
    below = apply("hip.floor", place)
    t = place - below
    if not is_cubic:
        return [(below, 1 - t), (below + 1, t)]
    a = _CUBIC_COEFFICIENT
    weights = _cubic_far(t + 1, a), _cubic_near(t, a), _cubic_near(1 - t, a), _cubic_far(2 - t, a)
    return [(brought_inside(below + step), w) for step, w in enumerate(weights, -1)]


def _grid_sample(node: Node) -> Tensor:
    x, grid = node.tensors()
    require(x.dtype.is_float, f"cannot sample {x.type}")
    fits = 3 <= x.rank == grid.rank <= 5 and grid.shape[-1] == x.rank - 2
    require(fits, complaint := f"cannot sample {x.type} by {grid.type}")
    require_equal(x.shape[:1], grid.shape[:1], complaint)
    images, channels, *extents = x.shape
    if 0 in (images, channels):
        return expand(x.like(0), (images, channels, *grid.shape[1:-1]))
    points = math.prod(grid.shape[1:-1])
    coordinates = transpose(reshape(grid, (images, points, len(extents))), (0, 2, 1))
    pixels = reshape(x, (images, channels, math.prod(extents)))
    # A grid lists its coordinates from the last axis to the first.
    per_axis = [
        _grid_taps(node, narrow(coordinates, 1, len(extents) - 1 - axis, 1), extent)
        for axis, extent in enumerate(extents)
    ]
    terms = []
    for corner in itertools.product(*per_axis):
        offset, inside = integers(0), constant(True)
        for (place, _), extent in zip(corner, extents):
            offset = offset * extent + cast(place, DType.I64)
            inside &= (place >= 0) & (place < extent)
        sample = take(pixels, expand(offset, (images, channels, points)), 2)
        weight = cast(functools.reduce(Tensor.__mul__, (weight for _, weight in corner)), x.dtype)
        terms.append(where(inside, sample * weight, 0))
    return reshape(functools.reduce(Tensor.__add__, terms), (images, channels, *grid.shape[1:-1]))


_RESIZE = Rule(
    _resize,
    {
        "mode": ("nearest", "linear", "bilinear", "cubic"),
        "coordinate_transformation_mode": COORDINATES,
        "nearest_mode": ROUNDINGS,
        "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    },
)

GRID_SAMPLE = Rule(
    in_f32(_grid_sample),
    {
        "mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
        "padding_mode": ("zeros", "border", "reflection"),
    },
)

RULES: Rules = {"Resize": _RESIZE, "Upsample": _RESIZE, "GridSample": GRID_SAMPLE}
