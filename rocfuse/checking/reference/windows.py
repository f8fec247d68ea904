"""Pools, and the sliding windows that they share with convolution."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rocfuse.checking.compare import Expectation, extremes
from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.reductions import Axes, integer_maximum
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array

_AVERAGE, _MAX = 0, 1


def windows(
    node: ReferenceNode, x: Array, padding: float = 0, overhang: float | None = None
) -> Array:
    """A view of [N, C, *places] as [N, C, *outputs, *taps].

    With `ceil_mode` the last window may hang over the end of the padding.
    """
    rank = x.ndim - 2
    pads = list(zip(node["pads"][:rank], node["pads"][rank:]))
    spans = [(k - 1) * d + 1 for k, d in zip(node["kernel_shape"], node["dilations"])]
    counts, beyond = [], []
    for extent, (lead, trail), span, stride in zip(x.shape[2:], pads, spans, node["strides"]):
        room = lead + extent + trail - span
        count = room // stride + 1
        if node.attributes.get("ceil_mode"):
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= lead + extent
        counts.append(count)
        beyond.append((0, max(0, max(count - 1, 0) * stride - room)))
    for widths, fill in ((pads, padding), (beyond, padding if overhang is None else overhang)):
        if np.any(widths):
            x = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=np.array(fill, x.dtype))
    outputs = (slice(0, n * stride, stride) for n, stride in zip(counts, node["strides"]))
    taps = (slice(None, None, dilation) for dilation in node["dilations"])
    every_window = sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    chosen: tuple[slice, ...] = (slice(None), slice(None), *outputs, *taps)
    return np.asarray(every_window[chosen])


def _lp_norm(x: Ball, axes: Axes, p: int) -> Ball:
    return abs(x).power(p).sum(axes).power(1 / p)


def _pool(node: ReferenceNode, x: Ball | Array) -> Outcome:
    rank = len(x.shape)
    taps = tuple(range(rank, 2 * rank - 2))
    if not isinstance(x, Ball):
        return integer_maximum(windows(node, x, extremes(x.dtype)[0]), taps).squeeze(taps)
    padding = -np.inf if node["pool_mode"] == _MAX else 0
    near = Ball(windows(node, x.value, padding), windows(node, x.error), x.precision)
    if node["pool_mode"] == _MAX:
        pooled = near.maximum(taps)
    elif node["pool_mode"] == _AVERAGE:
        ones = np.ones((1, 1, *x.shape[2:]))
        counted = windows(node, ones, bool(node["count_include_pad"]), overhang=0)
        pooled = near.sum(taps) / counted.sum(taps, keepdims=True)
    else:
        pooled = _lp_norm(near, taps, node["p"])
    return pooled.reshape(pooled.shape[:rank])


def _max_pool_indices(node: ReferenceNode, x: Ball | Array) -> Outcome:
    pixels = math.prod(x.shape[2:])
    shape = (*node.result.shape, math.prod(node["kernel_shape"]))
    offsets = np.broadcast_to(np.arange(pixels).reshape(x.shape[2:]), x.shape)
    places = windows(node, offsets, pixels).reshape(shape)
    values = x.value if isinstance(x, Ball) else x
    near = windows(node, values, extremes(values.dtype)[0]).reshape(shape)
    first_peak = np.where(near == near.max(-1, keepdims=True), places, pixels).min(-1)
    last_nan = np.where(near != near, places, -1).max(-1)
    best: Array = np.where(last_nan < 0, first_peak, last_nan)
    if not isinstance(x, Ball) or not x.error.any():
        return best
    error = windows(node, x.error).reshape(shape)
    rivals = (near + error >= (near - error).max(-1, keepdims=True)) | (places == best[..., None])
    rivals = (rivals | np.isinf(error).any(-1, keepdims=True)) & (places < pixels)
    in_doubt = (rivals & (error > 0)).any(-1)
    ends = np.where(rivals, places, pixels).min(-1), np.where(rivals, places, 0).max(-1)
    return Expectation(best, *(np.where(in_doubt, end, best) for end in ends))


def _pool_backward(node: ReferenceNode, dy: Ball, indices: Array | None) -> Ball:
    """Each tap scatters the gradient onto a layer of its own, and the layers are summed."""
    window, extents = node["kernel_shape"], node.result.shape[2:]

    def layers(values: Array) -> Array:
        canvas = np.zeros((math.prod(window), *node.result.shape))
        for layer, taps in zip(canvas, np.ndindex(*window)):
            geometry = zip(dy.shape[2:], node["strides"], taps, node["dilations"], node["pads"])
            lines = [np.arange(n) * s + t * d - lead for n, s, t, d, lead in geometry]
            kept = [np.flatnonzero((x >= 0) & (x < n)) for x, n in zip(lines, extents)]
            planes = [np.arange(n) for n in dy.shape[:2]]
            source = np.ix_(*planes, *kept)
            target = np.ix_(*planes, *(x[k] for x, k in zip(lines, kept)))
            share = values[source]
            if indices is not None:
                is_chosen = indices[source] == np.ravel_multi_index(target[2:], extents)
                share = np.where(is_chosen, share, 0)
            layer[target] = share
        return canvas

    return dy.moved(layers).sum((0,)).reshape(node.result.shape)


def _global_pool(node: ReferenceNode, x: Ball) -> Ball:
    pixels = tuple(range(2, len(x.shape)))
    if node["mode"] == _MAX:
        return x.maximum(pixels)
    return x.mean(pixels) if node["mode"] == _AVERAGE else _lp_norm(x, pixels, node["p"])


def _lrn(node: ReferenceNode, x: Ball) -> Ball:
    size, rank = node["size"], len(x.shape)
    widths = [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (rank - 2)
    near = (x * x).moved(lambda a: sliding_window_view(np.pad(a, widths), size, axis=1))
    squares = near.sum((rank,)).reshape(x.shape)
    return x * (squares * float(node["alpha"] / size) + float(node["bias"])).power(-node["beta"])


RULES = {
    "hip.pool": ReferenceRule(_pool),
    "hip.global_pool": ReferenceRule(_global_pool),
    "rocfuse.max_pool_indices": ReferenceRule(_max_pool_indices),
    "rocfuse.pool_backward": ReferenceRule(_pool_backward),
    "hip.lrn": ReferenceRule(_lrn),
}
