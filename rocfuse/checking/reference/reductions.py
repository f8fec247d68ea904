"""Ops that fold axes away."""

import math
from collections.abc import Callable

import numpy as np

from rocfuse.checking.compare import Expectation, extremes
from rocfuse.checking.reference.arithmetic import truncated_quotient
from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.rule import Outcome, ReferenceNode, ReferenceRule, unspecified
from rocfuse.types.datatypes import Array, DType

Axes = tuple[int, ...]


def _reduction(
    on_floats: Callable[[Ball, Axes], Ball], on_integers: Callable[[Array, Axes], Outcome]
) -> ReferenceRule:
    """Both functions keep the folded axes, with extent 1."""

    def compute(node: ReferenceNode, x: Ball | Array, listed: Array) -> Outcome:
        rank = len(x.shape)
        axes = tuple({axis % rank for axis in listed.reshape(-1).tolist()})
        if not axes and not node["noop_with_empty_axes"]:
            axes = tuple(range(rank))
        folded = on_floats(x, axes) if isinstance(x, Ball) else on_integers(x, axes)
        return _reshaped(folded, _kept_shape(node, x.shape, axes))

    return ReferenceRule(compute)


def _kept_shape(node: ReferenceNode, shape: tuple[int, ...], axes: Axes) -> list[int]:
    extents = [1 if axis in axes else n for axis, n in enumerate(shape)]
    return [n for axis, n in enumerate(extents) if node["keepdims"] or axis not in axes]


def _reshaped(x: Outcome, shape: list[int]) -> Outcome:
    return x.moved(lambda a: a.reshape(shape)) if isinstance(x, Expectation) else x.reshape(shape)


def integer_maximum(x: Array, axes: Axes) -> Array:
    return np.asarray(x.max(axes, keepdims=True, initial=extremes(x.dtype)[0]))


def _integer_minimum(x: Array, axes: Axes) -> Array:
    return np.asarray(x.min(axes, keepdims=True, initial=extremes(x.dtype)[1]))


def _integer_mean(x: Array, axes: Axes) -> Outcome:
    total = x.sum(axes, np.uint64 if x.dtype.kind == "u" else np.int64, keepdims=True)
    count = np.array(math.prod(x.shape[axis] for axis in axes), total.dtype)
    return unspecified(truncated_quotient(total, count).astype(x.dtype), count == 0)


def _l2_norm(x: Ball, axes: Axes) -> Ball:
    return (x * x).sum(axes).sqrt()


def _integer_l2_norm(x: Array, axes: Axes) -> Ball:
    norm = _l2_norm(Ball(x.astype(np.float64), np.zeros(x.shape), DType.F64), axes)
    # An f64 sum of whole numbers is exact while it fits in the significand.
    return Ball(norm.value, np.where(norm.value < 2**26, 0.0, norm.error), DType.F64)


def _arg_extreme(largest: bool) -> ReferenceRule:
    def compute(node: ReferenceNode, x: Ball | Array) -> Outcome:
        axis = node["axis"] % len(x.shape)

        def place(among: Array, last: bool) -> Array:
            found = np.argmax(np.flip(among, axis) if last else among, axis, keepdims=True)
            return np.asarray(x.shape[axis] - 1 - found if last else found, np.int64)

        if isinstance(x, Ball):
            value, error = x.value if largest else -x.value, x.error
        else:
            value, error = x if largest else ~x, np.zeros(x.shape)
        is_best = (value == value.max(axis, keepdims=True)) | (value != value)
        best = place(is_best, node["select_last_index"])
        shape = _kept_shape(node, x.shape, (axis,))
        if not error.any():
            return best.reshape(shape)
        rivals = is_best | (value + error >= (value - error).max(axis, keepdims=True))
        rivals |= np.isinf(error).any(axis, keepdims=True)
        in_doubt = (rivals & (error > 0)).any(axis, keepdims=True)
        low, high = (np.where(in_doubt, place(rivals, last), best) for last in (False, True))
        return _reshaped(Expectation(best, low, high), shape)

    return ReferenceRule(compute)


RULES = {
    "hip.reduce_sum": _reduction(Ball.sum, lambda x, axes: x.sum(axes, x.dtype, keepdims=True)),
    "hip.reduce_prod": _reduction(
        Ball.product, lambda x, axes: x.prod(axes, x.dtype, keepdims=True)
    ),
    "hip.reduce_max": _reduction(Ball.maximum, integer_maximum),
    "hip.reduce_min": _reduction(lambda x, axes: -(-x).maximum(axes), _integer_minimum),
    "hip.reduce_mean": _reduction(Ball.mean, _integer_mean),
    "hip.reduce_l2": _reduction(_l2_norm, _integer_l2_norm),
    "rocfuse.argmax": _arg_extreme(largest=True),
    "rocfuse.argmin": _arg_extreme(largest=False),
}
