"""Resize along an axis whose extent depends on a symbol, so that kernels work out the places."""

from dataclasses import dataclass

import numpy as np

from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.frontends.onnx.node import Node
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
from rocfuse.frontends.vocabulary.shape_folding import Real, lifted
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, integers
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import greatest, symbols_in

_TRANSFORM = "coordinate_transformation_mode"
_CENTRED = ("half_pixel", "pytorch_half_pixel")


@dataclass(frozen=True)
class Resized:
    new: int
    up: int
    down: int
    """The scale is `up / down`."""


def open_axes(node: Node) -> dict[int, Resized]:
    """The resized axes that depend on a symbol, by number."""
    x = node.x
    numbers = [axis_of(x, axis) for axis in node.get("axes") or range(x.rank)]
    old = [x.shape[axis] for axis in numbers]
    if node.has(3) and node.input(3).size:
        sizes = node.required_integers(3)
        if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            require_fixed([*old, *sizes], "an aspect ratio")
        axes = zip(numbers, old, sizes)
        return {axis: Resized(new, new, n) for axis, n, new in axes if symbols_in(n, new)}
    if not symbols_in(*old):
        return {}
    scales = np.ravel(node.get("scales") or node.constant(2 if node.version >= 11 else 1))
    return {axis: _scaled(n, s) for axis, n, s in zip(numbers, old, scales) if symbols_in(n)}


def _scaled(extent: int, scale: float) -> Resized:
    exact = lifted(np.array(scale)) if scale > 0 else None
    if exact is None:
        raise Error(f"cannot scale {extent} by {scale:g}, which is no short binary fraction")
    up, down = exact.item().numerator, exact.item().denominator
    if down > 1:  # runtimes multiply in f32
        Real(extent * up, down).checked()
    return Resized(extent * up // down, up, down)


def resize(node: Node, x: Tensor, axis: int, to: Resized) -> Tensor:
    old, mode, transform = x.shape[axis], node["mode"], node.get(_TRANSFORM, "asymmetric")
    is_known = transform in (*_CENTRED, "asymmetric", "align_corners")
    if to.up == to.down and transform != "tf_crop_and_resize":
        return x
    refusal = f"is not supported over the open extent {old} with"
    require(is_known, f"{refusal} {_TRANSFORM} = {transform!r}")
    require(mode != "cubic", f"{refusal} mode = 'cubic'")
    require(not node.get("antialias"), f"{refusal} antialias")
    if mode != "nearest":
        return _linear(widened(x), axis, *_places(transform, old, to))
    rounding = node.get("nearest_mode") or ("floor" if to.up >= to.down else "ceil")
    times = to.up // to.down
    is_whole = to.up % to.down == 0 and not symbols_in(times)
    repeats = rounding.startswith("round") if transform in _CENTRED else rounding == "floor"
    if is_whole and repeats and transform != "align_corners":
        return repeat(x, axis, times)
    places, unit = _places(transform, old, to)
    bias = {"floor": 0, "ceil": unit - 1, "round_prefer_ceil": unit // 2}
    return gather(x, (places + bias.get(rounding, (unit - 1) // 2)) / unit, axis)


def _places(transform: str, old: int, to: Resized) -> tuple[Tensor, int]:
    """Where each result lies in the input, as integers and their unit. They are inside it."""
    steps = iota(to.new)
    if transform == "align_corners":
        places, unit = steps * (old - 1), to.new - 1
    elif transform == "asymmetric":
        places, unit = steps * to.down, to.up
    else:
        places, unit = steps * (2 * to.down) + (to.down - to.up), 2 * to.up
        if transform == "pytorch_half_pixel":
            places = where(integers(to.new) > 1, places, 0)
    unit = greatest(unit, 1)
    return places.maximum(0).minimum((old - 1) * unit), unit


def _linear(x: Tensor, axis: int, places: Tensor, unit: int) -> Tensor:
    below = places / unit
    rest = apply("hip.mod", places, places.like(unit), fmod=1)
    # Where the weight is 0 the same element is read twice, which keeps the index in range.
    above = below + cast(rest > 0, DType.I64)
    weight = along(cast(rest, x.dtype) / unit, axis, x.rank)
    return gather(x, below, axis) * (1 - weight) + gather(x, above, axis) * weight
