"""RoiAlign, box by box, with every sample of each bin."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.rounding import ulp
from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array

_MOST_SAMPLES = 2**22
"""A box with more says nothing of its results, and nor does one whose corners are in doubt."""


@dataclass(frozen=True)
class _Axis:
    """Each array is [bins, samples]."""

    is_inside: Array
    neighbours: list[tuple[Array, Ball]]


def _bins(node: ReferenceNode, ends: Array, bins: int) -> tuple[Array, Array, float]:
    """Where each bin starts, their size, and their samples. It is rounded as a kernel rounds it."""
    real = node.precision.numpy.type
    start, end = ends.astype(real) * real(node["spatial_scale"]) - real(node["half_pixel"] / 2)
    size = (end - start if node["half_pixel"] else np.maximum(end - start, 1)) / real(bins)
    count = node["sampling_ratio"] or float(np.ceil(size))
    return start + np.arange(bins, dtype=real) * size, size, count


def _axis(node: ReferenceNode, origins: Array, size: Array, count: float, extent: int) -> _Axis:
    real = node.precision.numpy.type
    places = origins[:, None] + (np.arange(count, dtype=real) + 0.5) * size / real(count)
    inside = np.clip(places.astype(np.float64), 0, extent - 1)
    below = np.floor(inside).astype(np.intp)
    reach = np.array(np.abs(origins).max() + np.abs(size), np.float64)
    slack = ulp(np.ones(1), node.precision) + node.fast * 4 * ulp(reach, node.precision)
    weight = Ball(inside - below, np.broadcast_to(slack, places.shape), node.precision)
    neighbours = [(below, -weight + 1), (np.minimum(below + 1, extent - 1), weight)]
    return _Axis((places >= -1) & (places <= extent), neighbours)


def _pooled(node: ReferenceNode, image: Ball, rows: _Axis, columns: _Axis) -> Ball:
    """The samples are laid out as [channels, bins, samples, bins, samples, neighbours]."""
    is_inside = rows.is_inside[:, :, None, None] & columns.is_inside
    parts = []
    for (row, a), (column, b) in product(rows.neighbours, columns.neighbours):
        at = (slice(None), row[:, :, None, None], column)
        pixels = Ball(image.value[at], image.error[at], image.precision)
        part = a.reshape((*a.shape, 1, 1)) * b * pixels
        parts.append(part.moved(lambda x: np.where(is_inside, x, 0)))
    value, error = np.stack([x.value for x in parts], -1), np.stack([x.error for x in parts], -1)
    samples = Ball(value, error, node.precision)
    if node["mode"] == "max":
        return samples.maximum((2, 4, 5))
    return samples.sum((2, 4, 5)) / (samples.shape[2] * samples.shape[4])


def _roi_align(node: ReferenceNode, x: Ball, boxes: Ball, images: Array) -> Ball:
    shape, count = node.result.shape, x.shape[0]
    value, error = np.zeros(shape), np.zeros(shape)
    for n, (corners, given) in enumerate(zip(boxes.value, images.tolist())):
        rows, columns = _bins(node, corners[1::2], shape[2]), _bins(node, corners[::2], shape[3])
        is_known = np.isfinite([*rows[0], rows[1], *columns[0], columns[1]]).all()
        if boxes.error[n].any() or not is_known or abs(rows[2] * columns[2]) > _MOST_SAMPLES:
            error[n] = np.inf
        elif min(rows[2], columns[2]) > 0:
            at = min(max(given + count if given < 0 else given, 0), count - 1)
            image = Ball(x.value[at], x.error[at], x.precision)
            axes = _axis(node, *rows, x.shape[2]), _axis(node, *columns, x.shape[3])
            pooled = _pooled(node, image, *axes).reshape(shape[1:])
            value[n], error[n] = pooled.value, pooled.error
    return Ball(value, error, node.precision)


RULES = {"rocfuse.roi_align": ReferenceRule(_roi_align)}
