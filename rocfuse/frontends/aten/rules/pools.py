"""Pools and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rocfuse.dialects.ops.gradients import POOL_BACKWARD, POOL_INDICES
from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.dialects.ops.windows import AVERAGE, MAX
from rocfuse.frontends.aten.rules.operands import Rules, geometry
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    gather,
    iota,
    positions,
    reduce,
    reshape,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import Array, DType, TensorType
from rocfuse.types.extents.symbolic import possibly

Sizes = Sequence[int]


def _batched(x: Tensor, rank: int) -> Tensor:
    """An image with `rank` spatial axes may lack the axis of the batch."""
    return reshape(x, (1,) * (rank + 2 - x.rank) + x.shape)


def _slide(name: str, x: Tensor, /, **attributes: Any) -> Tensor:
    y = apply(name, _batched(x, len(attributes["kernel_shape"])), **attributes)
    return reshape(y, y.shape[y.rank - x.rank :])


def _spread(out: TensorType, dy: Tensor, indices: Tensor | None, window: dict[str, Any]) -> Tensor:
    rank = len(window["kernel_shape"])
    dy, indices = _batched(dy, rank), indices and _batched(indices, rank)
    result = TensorType((*dy.shape[:2], *out.shape[-rank:]), dy.dtype)
    return reshape(apply(POOL_BACKWARD, dy, indices, result=result, **window), out.shape)


def _max_pool(
    rank: int,
    _: TensorType,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    pad: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> list[Tensor]:
    window = geometry(rank, kernel, stride, pad, dilation) | {"ceil_mode": int(ceil)}
    peaks = _slide("hip.pool", x, pool_mode=MAX, storage_order=0, **window)
    return [peaks, _slide(POOL_INDICES, x, **window)]


def _max_pool_gradient(
    rank: int,
    out: TensorType,
    dy: Tensor,
    _x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    _ceil: bool,
    indices: Tensor,
) -> Tensor:
    return _spread(out, dy, indices, geometry(rank, kernel, stride, pad, dilation))


def _average_pool(
    rank: int,
    out: TensorType,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    pad: Sizes = (0,),
    ceil: bool = False,
    counts_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window = geometry(rank, kernel, stride, pad, [1])
    flags = {"ceil_mode": int(ceil), "count_include_pad": int(counts_pad), "storage_order": 0}
    pool = partial(_slide, "hip.pool", pool_mode=AVERAGE, **flags, **window)
    if divisor is None:
        return pool(x)
    require(x.dtype.is_float, "divides integers")
    return (means := pool(widened(x))) * _counts(x, means, window, counts_pad) / divisor


def _counts(x: Tensor, y: Tensor, window: dict[str, Any], counts_pad: bool) -> Tensor:
    """How many elements of `x` each of `y` is the average of."""
    counts = integers(1)
    columns = zip(window["kernel_shape"], window["strides"], window["pads"])
    for axis, (taps, stride, pad) in enumerate(columns, x.rank - len(window["strides"])):
        starts, margin = positions(y, axis) * stride - pad, pad * counts_pad
        counts *= (starts + taps).minimum(x.shape[axis] + margin) - starts.maximum(-margin)
    return cast(counts, y.dtype.widened)


def _average_pool_gradient(
    rank: int,
    out: TensorType,
    dy: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    pad: Sizes = (0,),
    ceil: bool = False,
    counts_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window = geometry(rank, kernel, stride, pad, [1])
    if divisor is None and not ceil and (counts_pad or not any(pad)):
        divisor = math.prod(window["kernel_shape"])
    shares = widened(dy) / (_counts(x, dy, window, counts_pad) if divisor is None else divisor)
    return _spread(out, shares, None, window)


class _Runs(NamedTuple):
    """Along one axis, the places from `starts[n]` up to `ends[n]` that element `n` draws on."""

    starts: Array
    ends: Array

    @staticmethod
    def of(old: int, new: int) -> "_Runs":
        """An adaptive pool's windows. Swapping the extents gives the windows of each pixel."""
        numbers = np.arange(new)
        return _Runs(numbers * old // new, -(-(numbers + 1) * old // new))

    @property
    def lengths(self) -> Array:
        return self.ends - self.starts

    def unfolded(self, x: Tensor, axis: int) -> Tensor:
        """Add an axis for the runs after `axis`. A short run repeats its last element."""
        places = self.starts[:, None] + np.arange(max(self.lengths))
        return gather(x, integers(np.minimum(places, self.ends[:, None] - 1)), axis)

    def without_repeats(self, x: Tensor, axis: int) -> Tensor:
        inside = np.arange(max(self.lengths)) < self.lengths[:, None]
        return where(constant(inside.reshape(inside.shape + (1,) * (x.rank - 2 - axis))), x, 0)

    def summed(self, x: Tensor, axis: int) -> Tensor:
        terms = self.without_repeats(self.unfolded(x, axis), axis)
        return reduce("sum", terms, [axis + 1], keep=False)


def _even_window(x: Tensor, sizes: Sizes) -> list[int] | None:
    """An adaptive pool's window, if it is a plain pool."""
    require(possibly(x.size != 0), "pools an empty tensor")
    extents = x.shape[-len(sizes) :]
    require_fixed([*extents, *sizes], "an image size")
    require(all(sizes), "gives an empty tensor")
    if any(old % new for old, new in zip(extents, sizes)):
        return None
    return [old // new for old, new in zip(extents, sizes)]


def _adaptive_average_pool(out: TensorType, x: Tensor, sizes: Sizes) -> Tensor:
    if window := _even_window(x, sizes):
        return _average_pool(len(sizes), out, x, window)
    x = widened(x)
    for axis, new in enumerate(sizes, x.rank - len(sizes)):
        runs = _Runs.of(x.shape[axis], new)
        x = runs.summed(x, axis) / along(constant(runs.lengths, x.dtype), axis, x.rank)
    return x


def _adaptive_average_pool_gradient(rank: int, out: TensorType, dy: Tensor, x: Tensor) -> Tensor:
    if window := _even_window(x, dy.shape[-rank:]):
        return _average_pool_gradient(rank, out, dy, x, window)
    dy = widened(dy)
    for axis in range(x.rank - rank, x.rank):
        old, new = x.shape[axis], dy.shape[axis]
        counts = along(constant(_Runs.of(old, new).lengths, dy.dtype), axis, x.rank)
        dy = _Runs.of(new, old).summed(dy / counts, axis)
    return dy


def _pixel_numbers(x: Tensor, rank: int) -> Tensor:
    extents = x.shape[-rank:]
    return reshape(iota(math.prod(extents), DType.I64), (1,) * (x.rank - rank) + extents)


def _adaptive_max_pool(out: TensorType, x: Tensor, sizes: Sizes) -> list[Tensor]:
    """The index is that of the last NaN, or else of the first maximum."""
    rank = len(sizes)
    if window := _even_window(x, sizes):
        return _max_pool(rank, out, x, window)
    near, places = x, _pixel_numbers(x, rank)
    for axis in reversed(range(x.rank - rank, x.rank)):
        runs = _Runs.of(x.shape[axis], out.shape[axis])
        near, places = runs.unfolded(near, axis), runs.unfolded(places, axis)
    taps = range(x.rank - rank + 1, near.rank, 2)
    peaks = reduce("max", near, taps)
    merits = where(near.equals(peaks), -1 - places, -1 - places.size)
    best = reduce("max", where(near.equals(near), merits, places), taps, keep=False)
    return [reshape(peaks, out.shape), where(best < 0, -1 - best, best)]


def _adaptive_max_pool_gradient(
    rank: int, out: TensorType, dy: Tensor, x: Tensor, indices: Tensor
) -> Tensor:
    if window := _even_window(x, dy.shape[-rank:]):
        return _spread(out, dy, indices, geometry(rank, window, (), [0], [1]))
    shares = widened(dy)
    for axis in reversed(range(x.rank - rank, x.rank)):
        runs = _Runs.of(dy.shape[axis], x.shape[axis])
        shares = runs.without_repeats(runs.unfolded(shares, axis), axis)
        indices = runs.unfolded(indices, axis)
    own = reshape(_pixel_numbers(x, rank), [n for extent in x.shape[-rank:] for n in (extent, 1)])
    windows = range(x.rank - rank + 1, shares.rank, 2)
    return reduce("sum", where(indices.equals(own), shares, 0), windows, keep=False)


RULES: Rules = {
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": _adaptive_average_pool,
    "adaptive_max_pool2d adaptive_max_pool3d": _adaptive_max_pool,
    **{
        name.format(rank): partial(rule, rank)
        for rank in (2, 3)
        for name, rule in (
            ("max_pool{}d_with_indices", _max_pool),
            ("max_pool{}d_with_indices_backward", _max_pool_gradient),
            ("avg_pool{}d", _average_pool),
            ("avg_pool{}d_backward", _average_pool_gradient),
            ("_adaptive_avg_pool{}d_backward", _adaptive_average_pool_gradient),
            ("adaptive_max_pool{}d_backward", _adaptive_max_pool_gradient),
        )
    },
}
