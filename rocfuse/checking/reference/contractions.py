"""Matrix products and convolution."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule
from rocfuse.checking.reference.windows import windows
from rocfuse.types.datatypes import Array, DType


def _multiply(node: ReferenceNode, a: Array, b: Array) -> Array:
    return np.asarray((a.mT if node["transA"] else a) @ (b.mT if node["transB"] else b))


def _product(node: ReferenceNode, a: Ball, b: Ball, dtype: DType | None = None) -> Ball:
    depth = a.shape[-2 if node["transA"] else -1]
    return node.product(a, b, partial(_multiply, node), depth, dtype)


def _matmul(node: ReferenceNode, a: Ball | Array, b: Ball | Array) -> Outcome:
    if isinstance(a, Ball) and isinstance(b, Ball):
        scale = float(node["rocfuse.scale"])
        return _product(node, a, b) if scale == 1 else _product(node, a, b) * scale
    return _multiply(node, np.asarray(a), np.asarray(b))


def _gemm(node: ReferenceNode, a: Ball, b: Ball, c: Ball | None) -> Ball:
    product = _product(node, a, b) * float(node["alpha"])
    return product if c is None or node["beta"] == 0 else product + c * float(node["beta"])


def _columns(node: ReferenceNode, x: Array, padding: float = 0) -> Array:
    """Unfold the windows into [images, groups, channels and taps, pixels]."""
    rank, groups, near = x.ndim - 2, node["group"], windows(node, x, padding)
    depth = x.shape[1] // groups * math.prod(node["kernel_shape"])
    taps_first = np.moveaxis(near, range(2, 2 + rank), range(-rank, 0))
    return taps_first.reshape(len(x), groups, depth, math.prod(near.shape[2 : 2 + rank]))


def _correlate(node: ReferenceNode, x: Array, w: Array, padding: float = 0) -> Array:
    filters = w.reshape(node["group"], len(w) // node["group"], math.prod(w.shape[1:]))
    sums = filters @ _columns(node, x, padding)
    return np.asarray(sums.reshape(len(x), len(w), *node.result.shape[2:]))


def _weights_gradient(node: ReferenceNode, x: Array, dy: Array) -> Array:
    groups, pixels = node["group"], math.prod(dy.shape[2:])
    slopes = dy.reshape(len(dy), groups, dy.shape[1] // groups, pixels)
    return np.asarray((slopes @ _columns(node, x).mT).sum(0).reshape(node.result.shape))


def _conv_backward_weights(node: ReferenceNode, x: Ball, dy: Ball) -> Ball:
    depth = dy.shape[0] * math.prod(dy.shape[2:])
    return node.product(x, dy, partial(_weights_gradient, node), depth)


def _window(images: Array, pixels: Iterable[slice]) -> Array:
    places: tuple[slice, ...] = (slice(None), slice(None), *pixels)
    return images[places]


def _scatter(node: ReferenceNode, x: Array, w: Array) -> Array:
    """Each tap adds a strided copy of the input to a canvas, whose pads are then cut off."""
    rank, groups, pixels = x.ndim - 2, node["group"], x.shape[2:]
    strides, dilations, taps = node["strides"], node["dilations"], w.shape[2:]
    columns = x.reshape(len(x), groups, len(w) // groups, math.prod(pixels))
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])
    extents = [
        s * (n - 1) + d * (k - 1) + 1 + extra
        for n, k, s, d, extra in zip(pixels, taps, strides, dilations, node["output_padding"])
    ]
    canvas = np.zeros((len(x), groups * w.shape[1], *extents), x.dtype)
    for tap in np.ndindex(taps):
        copy = filters[..., *tap].mT @ columns
        places = (
            slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilations, pixels, strides)
        )
        _window(canvas, places)[...] += copy.reshape(*canvas.shape[:2], *pixels)
    pads = node["pads"]
    kept = (slice(lead, n - trail) for n, lead, trail in zip(extents, pads, pads[rank:]))
    return _window(canvas, kept)


def _per_filter(vector: Ball, y: Ball) -> Ball:
    return vector.reshape((*vector.shape, *[1] * (len(y.shape) - 2)))


def _biased(y: Ball, bias: Ball | None) -> Ball:
    return y if bias is None else y + _per_filter(bias, y)


def _conv(
    node: ReferenceNode, x: Ball, w: Ball, bias: Ball | None, scale: Ball | None = None
) -> Ball:
    y = node.product(x, w, partial(_correlate, node), math.prod(w.shape[1:]))
    return _biased(y if scale is None else y * _per_filter(scale, y), bias)


def _conv_transpose(node: ReferenceNode, x: Ball, w: Ball, bias: Ball | None) -> Ball:
    depth = w.shape[0] // node["group"] * math.prod(w.shape[2:])
    return _biased(node.product(x, w, partial(_scatter, node), depth), bias)


def _wrapped(sums: Array) -> Array:
    """Sums of 8-bit products are exact in f64, which NumPy multiplies far faster than i64."""
    return sums.astype(np.int64).astype(np.int32)


def _widening_matmul(node: ReferenceNode, a: Ball, b: Ball) -> Ball:
    """Under `fast` a unit may flush subnormals, and those of f16 are the larger."""
    return _product(node, a, b, DType.F16)


def _quantized_matmul(node: ReferenceNode, a: Ball | Array, b: Ball | Array) -> Outcome:
    if isinstance(a, Ball) and isinstance(b, Ball):
        return _product(node, a, b, DType.F16)
    return _wrapped(_multiply(node, np.asarray(a, float), np.asarray(b, float)))


def _quantized_conv(
    node: ReferenceNode, x: Ball | Array, w: Ball | Array, padding: Array | None
) -> Outcome:
    if isinstance(x, Ball) and isinstance(w, Ball):
        return node.product(x, w, partial(_correlate, node), math.prod(w.shape[1:]), DType.F16)
    outside = 0 if padding is None else float(padding)
    return _wrapped(_correlate(node, np.asarray(x, float), np.asarray(w, float), outside))


RULES = {
    "hip.matmul": ReferenceRule(_matmul),
    "hip.gemm": ReferenceRule(_gemm),
    "hip.conv": ReferenceRule(_conv),
    "hip.conv_transpose": ReferenceRule(_conv_transpose),
    "rocfuse.conv_backward_weights": ReferenceRule(_conv_backward_weights),
    "rocfuse.widening_matmul": ReferenceRule(_widening_matmul),
    "rocfuse.quantized_matmul": ReferenceRule(_quantized_matmul),
    "rocfuse.quantized_conv": ReferenceRule(_quantized_conv),
}
