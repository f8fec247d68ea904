"""What is made of reductions: running totals, the softmax family and moments."""

from collections.abc import Sequence

from rocfuse.frontends.vocabulary.operations import (
    cast,
    narrow,
    pad,
    positions,
    reduce,
    reshape,
    unsqueeze,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.arrays import bounds
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly

COMBINERS = {"sum": "hip.add", "prod": "hip.mul", "max": "hip.max", "min": "hip.min"}

_LONGEST_DIRECT_SCAN = 128
_SCAN_BLOCK = 16


def identity(kind: str, dtype: DType) -> float:
    least, greatest = bounds(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": greatest}[kind]


def _scan_directly(kind: str, x: Tensor, axis: int, exclusive: bool) -> Tensor:
    """Each element reduces the whole row, with what comes after it masked."""
    own, other = positions(unsqueeze(x, axis + 1), axis), positions(unsqueeze(x, axis), axis + 1)
    counted = other < own if exclusive else other <= own
    terms = where(counted, unsqueeze(x, axis), identity(kind, x.dtype))
    return reduce(kind, terms, [axis + 1], keep=False)


def scan(kind: str, x: Tensor, axis: int, exclusive: bool) -> Tensor:
    """A long row is cut into blocks, whose totals are scanned in their turn."""
    levels = []
    while possibly((extent := x.shape[axis]) > _LONGEST_DIRECT_SCAN):
        padded = pad(x, axis, 0, -extent % _SCAN_BLOCK)
        before, count, after = x.shape[:axis], -(-extent // _SCAN_BLOCK), x.shape[axis + 1 :]
        blocks = reshape(padded, (*before, count, _SCAN_BLOCK, *after))
        levels.append((_scan_directly(kind, blocks, axis + 1, exclusive), padded.shape, extent))
        x, exclusive = reduce(kind, blocks, [axis + 1], keep=False), True
    result = _scan_directly(kind, x, axis, exclusive)
    for within_blocks, shape, extent in reversed(levels):
        carried = apply(COMBINERS[kind], unsqueeze(result, axis + 1), within_blocks)
        result = narrow(reshape(carried, shape), axis, 0, extent)
    return result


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
