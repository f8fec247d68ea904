"""Running totals, and what is made of reductions: the softmax family and moments."""

from collections.abc import Sequence

import numpy as np

from rocfuse.dialects.ops.ordered import SCAN
from rocfuse.frontends.vocabulary.folding import MOST_ELEMENTS
from rocfuse.frontends.vocabulary.operations import (
    cast,
    narrow,
    pad,
    positions,
    reduce,
    unsqueeze,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import surely

COMBINERS = {"sum": "hip.add", "prod": "hip.mul", "max": "hip.max", "min": "hip.min"}
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

_LONGEST_DIRECT_SCAN = 8
"""One thread reduces a row this short, so the scan needs no kernel of its own."""


def identity(kind: str, dtype: DType) -> float:
    least, greatest = bounds(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}[kind]


def _scan_directly(kind: str, x: Tensor, axis: int, exclusive: bool) -> Tensor:
    """Each element reduces the whole row, with what comes after it masked."""
    own, other = positions(unsqueeze(x, axis + 1), axis), positions(unsqueeze(x, axis), axis + 1)
    counted = other < own if exclusive else other <= own
    terms = where(counted, unsqueeze(x, axis), identity(kind, x.dtype))
    return reduce(kind, terms, [axis + 1], keep=False)


def scan(kind: str, x: Tensor, axis: int, exclusive: bool = False) -> Tensor:
    """Running totals. If `exclusive`, an element's own total leaves it out."""
    extent = x.shape[axis]
    if surely(extent <= _LONGEST_DIRECT_SCAN) or x.expressions is not None:
        return _scan_directly(kind, x, axis, exclusive)
    if exclusive:
        x = narrow(pad(x, axis, 1, 0, identity(kind, x.dtype)), axis, 0, extent)
    if x.known is None or x.size > MOST_ELEMENTS:
        return apply(SCAN, x, axis=axis, kind=kind)
    exact = x.known.astype(np.float64) if x.dtype.is_float else x.known
    with np.errstate(all="ignore"):
        return constant(_UFUNCS[kind].accumulate(exact, axis), x.dtype)


def segmented_scan(kind: str, x: Tensor, axis: int, starts: Tensor) -> Tensor:
    """Running totals that start anew wherever `starts` holds."""
    return apply(SCAN, x, starts, axis=axis, kind=kind)


def softmax(x: Tensor, axis: int) -> Tensor:
    if axis == x.rank - 1:
        return apply("hip.miopen.softmax", x)
    return apply("rocfuse.softmax", x, axis=axis)


def log_normaliser(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """log(sum(exp(shifted))), for rows whose maximum is 0.

    The 1 that the maximum contributes is kept out of the sum, where it would swallow small terms.
    """
    is_peak = shifted.equals(0)
    others = reduce("sum", where(is_peak, 0, apply("hip.exp", shifted)), axes)
    ties = reduce("sum", cast(is_peak, shifted.dtype), axes) - 1
    return apply("rocfuse.log1p", others + ties)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - reduce("max", x, [axis])
    return shifted - log_normaliser(shifted, [axis])


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in f32 or wider, with `axes` kept."""
    mean = reduce("mean", x := widened(x), axes)
    deviation = x - mean
    return mean, reduce("mean", deviation * deviation, axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return apply("hip.reciprocal", apply("hip.sqrt", widened(variance) + epsilon))
