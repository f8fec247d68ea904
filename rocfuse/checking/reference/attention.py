"""Attention, with room for a kernel that takes the keys a tile at a time."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from rocfuse.checking.reference.ball import FUNCTION_ULPS, Ball
from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array

_EPSILON = 2.0**-23
_LEAST_OF_EXP2 = 2.0**-126
_SCORE_ROUNDINGS = 4
"""Scores are rounded when the mask is added, the maximum subtracted and the base changed."""
_LEAST_ABSORBING = 2.0**30
"""A mask this large swallows an ordinary score whole, so that the keys under it tie."""
_EXTENSIONS = {"zero_nan_rows": False, "fill": -np.inf, "adds_fill": False, "floor": -np.inf}
"""Defaults for the attributes that an op in a stored bundle may lack."""


def _attention(
    node: ReferenceNode,
    q: Ball,
    k: Ball,
    v: Ball,
    mask: Ball | Array | None,
    keep: Array | None = None,
) -> Ball:
    """A head at a time, since the scores of all may not fit in memory."""
    node = replace(node, attributes={**_EXTENSIONS, **node.attributes})
    (batch, heads, queries, _), (_, shared_heads, keys, _) = q.shape, k.shape
    value, error = np.zeros(node.result.shape), np.zeros(node.result.shape)
    visible = np.tri(queries, keys, _diagonal(node, queries, keys), dtype=bool)
    for item, head in np.ndindex(batch, heads) if keys else ():
        shared = head // (heads // shared_heads)
        scores = node.product(
            _part(q, item, head), _part(k, item, shared), lambda a, b: a @ b.T, q.shape[3]
        ) * float(node["scale"])
        hidden = _hidden(node, scores)
        if keep is not None:
            scores = _chosen(_matrix(keep, item, head), scores, _number(node, 0))
        if isinstance(mask, Ball):
            scores = _biased(scores, _part(mask, item, head))
        elif mask is not None:
            scores = _chosen(_matrix(mask, item, head), scores, hidden)
        scores = _floored(node, _chosen(visible, scores, hidden))
        y = _averaged(node, _weights(node, scores), _part(v, item, shared))
        value[item, head], error[item, head] = y.value, y.error
    return Ball(value, error, node.precision)


def _diagonal(node: ReferenceNode, queries: int, keys: int) -> int:
    return int(max(-queries, min(node["diagonal"], keys))) if node["causal"] else keys


def _matrix(x: Array, item: int, head: int) -> Array:
    x = x.reshape((1,) * (4 - x.ndim) + x.shape)
    return np.asarray(x[item % x.shape[0], head % x.shape[1]])


def _part(x: Ball, item: int, head: int) -> Ball:
    return x.moved(lambda array: _matrix(array, item, head))


def _number(node: ReferenceNode, number: float) -> Ball:
    return Ball(np.array(number, np.float64), np.zeros(()), node.precision)


def _hidden(node: ReferenceNode, scores: Ball) -> Ball:
    """What the scores become where their keys are hidden."""
    fill = _number(node, node["fill"])
    return _biased(scores, fill) if node["adds_fill"] and node["fill"] > -np.inf else fill


def _chosen(condition: Array, then: Ball, otherwise: Ball) -> Ball:
    value = np.where(condition, then.value, otherwise.value)
    return Ball(value, np.where(condition, then.error, otherwise.error), then.precision)


def _floored(node: ReferenceNode, scores: Ball) -> Ball:
    value = np.maximum(scores.value, node["floor"])
    error = np.where(scores.value + scores.error < node["floor"], 0, scores.error)
    return Ball(value, error, scores.precision)


def _biased(scores: Ball, mask: Ball) -> Ball:
    """The sum is an f32 one, which is what makes a row under the lowest float uniform."""
    value = (scores.value + mask.value).astype(np.float32).astype(np.float64)
    swallows = mask.magnitude >= np.maximum(
        _LEAST_ABSORBING, (scores.magnitude + scores.error) * 16 / _EPSILON
    )
    rounding = _SCORE_ROUNDINGS * _EPSILON * mask.magnitude
    error = mask.error + np.where(swallows, 0, scores.error + rounding)
    return Ball(value, error, scores.precision)


def _weights(node: ReferenceNode, scores: Ball) -> Ball:
    """Return unnormalised weights. A row's largest is 1, or 0 if it has no visible key."""
    # Any shift gives the same quotient, so the error of this one does not matter.
    peak = scores.value.max(1, keepdims=True)
    shifted = scores.value - np.where(peak == -np.inf, 0, peak)
    size = np.where(scores.magnitude < _LEAST_ABSORBING, scores.magnitude, 0)
    size = size + np.where(np.isfinite(shifted), -shifted, 0)
    # Each new maximum rescales what has been summed so far.
    ulps = _SCORE_ROUNDINGS * size + FUNCTION_ULPS + math.sqrt(scores.shape[1])
    value, high = np.exp(shifted), np.exp(shifted + scores.error + ulps * _EPSILON)

    limits = ml_dtypes.finfo(node.result.dtype.numpy)  # type: ignore[no-untyped-call]
    error = high * (1 + float(limits.eps) / 2) - value
    # A subnormal weight is rounded to a fixed step. exp2 may flush one that is subnormal in f32.
    least = float(limits.smallest_normal)
    lost = max(float(limits.smallest_subnormal) / 2, _LEAST_OF_EXP2)
    error = error + np.where(value - error < least, np.minimum(high, lost), 0)
    error = np.where(np.isnan(value), 0, error)
    return Ball(value, np.where(np.isfinite(scores.error), error, np.inf), scores.precision)


def _averaged(node: ReferenceNode, weights: Ball, v: Ball) -> Ball:
    total = weights.sum((1,))
    y = node.product(weights, v, np.matmul, v.shape[0]) / total
    is_empty = (total.value == 0) & np.isfinite(total.error)
    if node["zero_nan_rows"]:
        is_empty |= np.isnan(total.value)
    zeroes = node["zero_hidden_rows"] or node["zero_nan_rows"]
    value = np.where(is_empty, 0.0 if zeroes else np.nan, y.value)
    error = np.where(is_empty, np.finfo(np.float64).smallest_subnormal, y.error)
    if (is_special := ~np.isfinite(v.value)).any():
        # 0 times infinity is NaN, unless the key's tile is skipped.
        error = np.where((weights.value <= weights.error) @ is_special, np.inf, error)
    return Ball(value, error, y.precision)


RULES = {"rocfuse.attention": ReferenceRule(_attention)}
