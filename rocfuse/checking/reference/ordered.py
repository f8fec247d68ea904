"""Scans, sorts, binary searches and non-maximum suppression."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from rocfuse.checking.reference.ball import Ball, distance, either_zero
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule, unspecified
from rocfuse.types.datatypes import Array

_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_WHOLE_ROW = -1


def _value(x: Ball | Array) -> Array:
    return x.value if isinstance(x, Ball) else x


def _error(x: Ball | Array) -> Array:
    return x.error if isinstance(x, Ball) else np.zeros(x.shape)


def _running(combine: np.ufunc, x: Array, axis: int, starts: Array | None) -> Array:
    if starts is None:
        return combine.accumulate(x, axis, x.dtype)
    pairs = zip(np.moveaxis(x, axis, 0), np.moveaxis(np.broadcast_to(starts, x.shape), axis, 0))
    totals = accumulate(pairs, lambda a, b: (np.where(b[1], b[0], combine(a[0], b[0])), None))
    return np.stack([total for total, _ in totals], axis)


def _scan(node: ReferenceNode, x: Ball | Array, starts: Array | None) -> Outcome:
    def running(kind: str) -> Callable[[Array], Array]:
        return lambda values: _running(_COMBINERS[kind], values, node["axis"], starts)

    kind = node["kind"]
    if not isinstance(x, Ball):
        return running(kind)(x)
    if kind in ("sum", "prod"):
        total = Ball.summed_by if kind == "sum" else Ball.multiplied_by
        return total(x, running(kind), x.shape[node["axis"]])
    value = running(kind)(x.value)
    return Ball(value, running("max")(x.error) + either_zero(value), x.precision)


def _ranks(x: Array) -> Array:
    """Integers in the order of `x`. The zeros are equal, and NaN comes last."""
    return np.unique(x, return_inverse=True, equal_nan=True)[1].reshape(x.shape)


def _sort(node: ReferenceNode, x: Ball | Array) -> tuple[Outcome, Outcome]:
    axis, count, ranks = node["axis"], node["count"], _ranks(_value(x))
    order = np.argsort(-ranks if node["descending"] else ranks, axis, kind="stable")
    order = order if count == _WHOLE_ROW else order.take(range(count), axis)
    values = np.take_along_axis(_value(x), order, axis)
    if not isinstance(x, Ball):
        return values, order
    # No element of a sorted row moves by more than some element of the row does.
    error = np.broadcast_to(x.error.max(axis, keepdims=True), order.shape)
    return Ball(values, error, x.precision), unspecified(order, _is_in_doubt(x, order, node))


def _is_in_doubt(x: Ball, order: Array, node: ReferenceNode) -> Array:
    """Whether another element may belong at each place of `order`."""
    axis = node["axis"]
    reach = 2 * x.error.max(axis, keepdims=True)
    if not reach.any():
        return np.zeros(order.shape, bool)
    ordered = np.sort(x.value, axis)
    ordered = np.flip(ordered, axis) if node["descending"] else ordered
    gaps = np.minimum(*(distance(ordered, np.roll(ordered, n, axis)) for n in (1, -1)))
    is_close: Array = (gaps <= reach) & (reach > 0)
    return is_close.take(range(order.shape[axis]), axis)


def _search(node: ReferenceNode, keys: Ball | Array, values: Ball | Array) -> Outcome:
    """Where the keys are not sorted, any count is right."""
    axis = node["axis"] % len(keys.shape)
    ranks = _ranks(np.concatenate([_value(keys).ravel(), _value(values).ravel()]))
    key_ranks, wanted = (
        part.reshape(x.shape)
        for part, x in zip(np.split(ranks, [_value(keys).size]), (keys, values))
    )
    is_open = (np.diff(key_ranks, axis=axis) < 0).any(axis, keepdims=True)
    is_open = is_open | _error(keys).any(axis, keepdims=True) | (_error(values) > 0)
    counts = np.zeros(node.result.shape, np.int64)
    rows = np.moveaxis(counts, axis, -1)
    key_rows, value_rows = (np.moveaxis(x, axis, -1) for x in (key_ranks, wanted))
    key_rows = np.broadcast_to(key_rows, (*rows.shape[:-1], keys.shape[axis]))
    value_rows = np.broadcast_to(value_rows, rows.shape)
    for row in np.ndindex(rows.shape[:-1]):
        rows[row] = key_rows[row].searchsorted(
            value_rows[row], "right" if node["inclusive"] else "left"
        )
    return unspecified(counts, np.broadcast_to(is_open, counts.shape))


def _suppress(
    node: ReferenceNode, eligible: Array, boxes: Ball, most: Array, threshold: Ball
) -> Outcome:
    """Every step is one operation in f32, so boxes that are exact have one right answer."""
    kept, limit = np.zeros_like(eligible), threshold.value.astype(np.float32)
    for row in np.ndindex(eligible.shape[:-1]):
        low, high = np.split(boxes.value[row].astype(np.float32), 2, axis=1)
        areas, is_left = (high - low).prod(1), eligible[row].copy()
        while is_left.any() and kept[row].sum() < most.astype(np.int64):
            first = int(is_left.argmax())
            sides = np.minimum(high, high[first]) - np.maximum(low, low[first])
            shared = sides.prod(1)
            is_left &= ~((sides > 0).all(1) & (shared / (areas + areas[first] - shared) > limit))
            is_left[first], kept[(*row, first)] = False, True
    is_inexact = (boxes.error.any(-1) & eligible) | (threshold.error > 0)
    return unspecified(kept, np.logical_or.accumulate(is_inexact, -1))


RULES = {
    "rocfuse.scan": ReferenceRule(_scan),
    "rocfuse.sort": ReferenceRule(_sort),
    "rocfuse.search": ReferenceRule(_search),
    "rocfuse.suppress": ReferenceRule(_suppress),
}
