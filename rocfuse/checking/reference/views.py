"""Ops that only move elements, or count them."""

from typing import Any

import numpy as np

from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array


def _integers(given: Array | None, otherwise: Any = ()) -> list[int]:
    return list(otherwise if given is None else given.reshape(-1).tolist())


def _slice(
    _: ReferenceNode, x: Array, starts: Array, ends: Array, axes: Array | None, steps: Array | None
) -> Array:
    for axis, start, end, step in zip(
        _integers(axes, range(starts.size)),
        _integers(starts),
        _integers(ends),
        _integers(steps, [1] * starts.size),
    ):
        extent = x.shape[axis]
        start, end = (n + extent if n < 0 else n for n in (start, end))
        if step > 0:
            start, end = min(max(start, 0), extent), min(max(end, 0), extent)
        else:
            start, end = min(max(start, 0), extent - 1), min(max(end, -1), extent - 1)
        x = np.take(x, np.array(range(start, end, step), np.intp), axis)
    return x


def _strided_box(node: ReferenceNode) -> tuple[Array, ...]:
    axes = zip(node["static_offsets"], node["static_sizes"], node["static_strides"])
    return np.ix_(*(offset + stride * np.arange(size) for offset, size, stride in axes))


def _insert_slice(node: ReferenceNode, x: Array, into: Array) -> Array:
    result = into.copy()
    result[_strided_box(node)] = x.reshape(node["static_sizes"])
    return result


def _pad(
    node: ReferenceNode, x: Array, pads: Array, fill: Array | None, axes: Array | None
) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[_integers(axes) or list(range(x.ndim))] = pads.reshape(2, -1).T
    if not widths.any():
        return x
    grow = np.maximum(widths, 0)
    kept = tuple(slice(max(-lead, 0), trail if trail < 0 else None) for lead, trail in widths)
    if node["mode"] != "constant":
        # What is cropped away is not there to be mirrored or repeated.
        return np.pad(x[kept], grow, node["mode"])
    value = 0 if fill is None else fill.reshape(())
    padded = np.full(x.shape + grow.sum(axis=1), value, x.dtype)
    padded[tuple(slice(lead, lead + n) for lead, n in zip(grow[:, 0], x.shape))] = x
    return np.asarray(padded[kept])


def _places(indices: Array, extent: int) -> Array:
    """Negative indices count from the end; those still out of range are clamped."""
    if indices.dtype.kind == "u":
        indices = np.minimum(indices.astype(np.uint64), extent)
    signed = indices.astype(np.int64)
    return np.asarray(np.clip(np.where(signed < 0, signed + extent, signed), 0, extent - 1))


def _gather(node: ReferenceNode, data: Array, indices: Array) -> Array:
    axis = node["axis"] % data.ndim
    return np.asarray(np.take(data, _places(indices, data.shape[axis]), axis))


def _gather_elements(node: ReferenceNode, data: Array, indices: Array) -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[node["axis"]] = _places(indices, data.shape[node["axis"]])
    return data[tuple(places)]


def _gather_nd(node: ReferenceNode, data: Array, indices: Array) -> Array:
    batch, outer = node["batch_dims"], indices.shape[:-1]
    places: list[Array] = list(np.indices(outer, sparse=True)[:batch])
    for n in range(indices.shape[-1]):
        places.append(_places(indices[..., n], data.shape[batch + n]))
    return np.broadcast_to(data[tuple(places)], outer + data.shape[len(places) :])


def _in_range(node: ReferenceNode, x: Array) -> Array:
    clamped = np.maximum(np.minimum(x.astype(object), node["most"]), node["least"])
    return np.asarray(clamped, np.int64)


def _update(node: ReferenceNode, cache: Array, rows: Array, places: Array) -> Array:
    axis = node["axis"] % cache.ndim
    extent = cache.shape[axis]
    index: list[Array] = list(np.indices(rows.shape))
    given = np.broadcast_to(places.astype(np.int64), rows.shape)
    first = given % max(extent, 1) if node["circular"] else np.minimum(given, extent)
    place = first + index[axis] if places.shape[axis] == 1 else first
    index[axis] = place % max(extent, 1) if node["circular"] else place
    result, is_kept = cache.copy(), (given >= 0) & (index[axis] < extent)
    if node["clears"]:
        each = np.arange(extent).reshape(extent, *[1] * (cache.ndim - 1 - axis))
        is_after = (each >= places.astype(np.int64)) & (places >= 0)
        result[np.broadcast_to(is_after, cache.shape)] = 0
    result[tuple(x[is_kept] for x in index)] = rows[is_kept]
    return result


def _elements(node: ReferenceNode, numbers: Any) -> Array:
    return np.array(numbers, np.int64).astype(node.result.dtype.numpy).reshape(node.result.shape)


def _iota(node: ReferenceNode) -> Array:
    return _elements(node, node["start"] + node["step"] * np.arange(node.result.size))


_RESHAPE = ReferenceRule(lambda node, x, *_: x.reshape(node.result.shape))

RULES = {
    "tensor.expand_shape": _RESHAPE,
    "tensor.collapse_shape": _RESHAPE,
    "tensor.reshape": _RESHAPE,
    "hip.transpose": ReferenceRule(lambda node, x: x.transpose(node["perm"])),
    "hip.expand": ReferenceRule(lambda node, x, _: np.broadcast_to(x, node.result.shape)),
    "hip.tile": ReferenceRule(lambda _, x, repeats: np.tile(x, _integers(repeats))),
    "hip.slice": ReferenceRule(_slice),
    "tensor.extract_slice": ReferenceRule(
        lambda node, x: x[_strided_box(node)].reshape(node.result.shape)
    ),
    "tensor.insert_slice": ReferenceRule(_insert_slice),
    "tensor.concat": ReferenceRule(lambda node, *parts: np.concatenate(parts, node["dim"])),
    "hip.pad": ReferenceRule(_pad),
    "rocfuse.extents": ReferenceRule(lambda node: _elements(node, node["values"])),
    "rocfuse.iota": ReferenceRule(_iota),
    "hip.gather": ReferenceRule(_gather),
    "hip.gather_elements": ReferenceRule(_gather_elements),
    "hip.gather_nd": ReferenceRule(_gather_nd),
    "rocfuse.update": ReferenceRule(_update),
    "rocfuse.store": ReferenceRule(lambda _, rows, places: rows),
    "rocfuse.precise": ReferenceRule(lambda _, x: x),
    "rocfuse.in_range": ReferenceRule(_in_range),
}
