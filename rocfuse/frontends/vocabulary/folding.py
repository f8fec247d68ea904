"""Evaluating ops on compile-time values, to the results that their kernels would give.

A broadcast stays a NumPy view with strides of zero, so a huge fill costs one element.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rocfuse.dialects.definition import Kind, Op
from rocfuse.dialects.ops.views import pad_widths, slice_box
from rocfuse.types.arrays import (
    ARITHMETIC,
    bounds,
    compact,
    convert,
    divide,
    strided,
    unpacked,
    widened,
)
from rocfuse.types.datatypes import Array, DType

MOST_ELEMENTS = 2**22
"""An op that would have to store more, and more than its inputs do, is left to a kernel."""


def fold(op: Op, inputs: Sequence[Array]) -> Array | None:
    """The result of `op`, given the inputs that it has, or None if it must run as a kernel."""
    if op.result.size == 0:
        return np.empty(op.result.shape, op.result.dtype.numpy)
    if op.name in _VIEWS:
        return _VIEWS[op.name](op, inputs[0])
    stored = [compact(x) for x in inputs]
    allowance = max(MOST_ELEMENTS, sum(x.size for x in stored))
    with np.errstate(all="ignore"):
        if op.kind is Kind.POINTWISE:
            size = math.prod(np.broadcast_shapes(*(x.shape for x in stored)))
            if op.name not in _POINTWISE or size > allowance:
                return None
            result = _POINTWISE[op.name](*map(widened, stored), **op.attributes)
        elif op.name == "tensor.reshape" and stored[0].size == 1:
            result = stored[0].reshape(())
        elif op.name in _OTHERS and max(op.result.size, *(x.size for x in inputs)) <= allowance:
            result = np.reshape(_OTHERS[op.name](op, *inputs), op.result.shape)
        else:
            return None
    return np.broadcast_to(convert(np.asarray(result), op.result.dtype), op.result.shape)


def _in_f64(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    return lambda x: function(x.astype(np.float64))


def _power(x: Array, exponent: Array) -> Any:
    if x.dtype.kind == "f":
        return np.float_power(x, exponent)
    # Only 1 and -1 have a reciprocal that is an integer.
    vanishes = (exponent < 0) & (np.abs(x) != 1)
    return np.where(vanishes, 0, np.power(x, np.where(exponent < 0, exponent & 1, exponent)))


# fmt: off
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{f"hip.{name}": rule for name, rule in ARITHMETIC.items()},
    "hip.mod": lambda a, b, fmod: np.fmod(a, b) if fmod else np.mod(a, b),
    "hip.equal": np.equal, "hip.less": np.less, "rocfuse.less_equal": np.less_equal,
    "hip.and": np.logical_and, "hip.or": np.logical_or, "hip.not": np.logical_not,
    "hip.where": np.where, "hip.isnan": np.isnan, "hip.cast": lambda x, **_: x,
    "hip.abs": np.abs, "hip.sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "hip.ceil": np.ceil, "hip.floor": np.floor,
    "hip.pow": lambda x, exponent: _power(x, x.dtype.type(exponent)), "rocfuse.pow": _power,
    "hip.sigmoid": _in_f64(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),
    "hip.softplus": _in_f64(lambda x: np.logaddexp(0, x)),
    "hip.erf": np.vectorize(math.erf, [np.float64]),
    "rocfuse.bit_and": np.bitwise_and, "rocfuse.bit_or": np.bitwise_or,
    "rocfuse.bit_xor": np.bitwise_xor, "rocfuse.sub_byte_cast": lambda x: x,
    "rocfuse.shift_left": np.left_shift, "rocfuse.shift_right": np.right_shift,
    **{f"hip.{name}": _in_f64(getattr(np, name))
       for name in ("exp", "log", "sin", "cos", "atan", "tanh")},
    **{f"rocfuse.{name}": _in_f64(getattr(np, name))
       for name in ("expm1", "log1p", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh",
                    "atanh", "log2", "log10")},
}
# fmt: on


def _slice(op: Op, x: Array, *_: Array) -> Array:
    box = slice_box(op)
    return strided(x, box.starts, box.steps, box.sizes)


_VIEWS: dict[str, Callable[..., Array]] = {
    "hip.transpose": lambda op, x: x.transpose(op["perm"]),
    "hip.expand": lambda op, x, *_: np.broadcast_to(x, op.result.shape),
    "hip.slice": _slice,
}


def _pad(op: Op, x: Array, _: Array, *rest: Array) -> Array:
    before, after = pad_widths(op)
    ends = (extent + min(trail, 0) for extent, trail in zip(x.shape, after))
    cropped = x[tuple(slice(max(-lead, 0), max(end, 0)) for lead, end in zip(before, ends))]
    widths = [(max(lead, 0), max(trail, 0)) for lead, trail in zip(before, after)]
    fill = {"constant_values": rest[0].reshape(())} if op.has(2) else {}
    padded: Array = np.pad(cropped, widths, op["mode"], **fill)
    # A crop that takes all of the input goes on into the padding at the other end.
    return padded[tuple(map(slice, op.result.shape))]


def _in_range(indices: Array, extent: int) -> Any:
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, extent)
    indices = indices.astype(np.int64)
    return np.clip(np.where(indices < 0, indices + extent, indices), 0, extent - 1)


def _gather_elements(op: Op, x: Array, indices: Array) -> Any:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[op["axis"]] = _in_range(indices, x.shape[op["axis"]])
    return x[tuple(places)]


def _gather_nd(op: Op, x: Array, indices: Array) -> Any:
    places: list[Array] = list(np.indices(indices.shape[:-1], sparse=True)[: op["batch_dims"]])
    for coordinate in np.moveaxis(indices, -1, 0):
        places.append(_in_range(coordinate, x.shape[len(places)]))
    return x[tuple(places)]


def _reduction(function: Callable[[Array, tuple[int, ...]], Any]) -> Callable[..., Any]:
    def rule(op: Op, x: Array, *_: Array) -> Any:
        assert op.definition.rows is not None
        return function(widened(x), op.definition.rows(op).axes)

    return rule


def _sum(x: Array, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None)


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = np.asarray(_sum(x, axes))
    return divide(total, np.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype))


def _arg_extreme(function: Callable[[Array, int], Any], op: Op, x: Array) -> Any:
    x, axis = widened(x), op["axis"]
    if op["select_last_index"]:
        return x.shape[axis] - 1 - function(np.flip(x, axis), axis)
    return function(x, axis)


def _matmul(op: Op, a: Array, b: Array) -> Any:
    sums = widened(a.mT if op["transA"] else a) @ widened(b.mT if op["transB"] else b)
    return sums if op["rocfuse.scale"] == 1 else sums * op["rocfuse.scale"]


def _softmax(x: Array, axes: tuple[int, ...]) -> Any:
    weights = np.exp(x.astype(np.float64) - x.max(axes, keepdims=True))
    return weights / weights.sum(axes, keepdims=True)


_OTHERS: dict[str, Callable[..., Any]] = {
    "tensor.reshape": lambda op, x: x,
    "tensor.concat": lambda op, *parts: np.concatenate(parts, op["dim"]),
    "hip.tile": lambda op, x, repeats: np.tile(x, repeats),
    "hip.pad": _pad,
    "hip.gather": lambda op, x, at: x.take(_in_range(at, x.shape[op["axis"]]), op["axis"]),
    "hip.gather_elements": _gather_elements,
    "hip.gather_nd": _gather_nd,
    "hip.matmul": _matmul,
    "rocfuse.unpack": lambda op, x: unpacked(x, op["bits"], op.result.shape),
    "hip.reduce_sum": _reduction(_sum),
    "hip.reduce_mean": _reduction(_mean),
    "hip.reduce_prod": _reduction(np.prod),
    "hip.reduce_l2": _reduction(lambda x, axes: np.sqrt(np.square(x, dtype=float).sum(axes))),
    "hip.reduce_max": _reduction(lambda x, axes: x.max(axes, initial=bounds(DType.of(x.dtype))[0])),
    "hip.reduce_min": _reduction(lambda x, axes: x.min(axes, initial=bounds(DType.of(x.dtype))[1])),
    "rocfuse.argmax": partial(_arg_extreme, np.argmax),
    "rocfuse.argmin": partial(_arg_extreme, np.argmin),
    "hip.miopen.softmax": _reduction(_softmax),
    "rocfuse.softmax": _reduction(_softmax),
}

MOVES: dict[str, Callable[..., Any]] = {
    **_VIEWS,
    **{name: _OTHERS[name] for name in _OTHERS if "gather" in name},
    **{name: _OTHERS[name] for name in ("tensor.reshape", "hip.tile")},
}
"""The ops that only move the elements of their first input, whatever those are."""

FOLDED = frozenset({*_POINTWISE, *_VIEWS, *_OTHERS})
"""The ops that can be evaluated."""
