"""Products of quantised bytes as exact i32 sums. Zero points are taken out after summing:

    sum (a - za)(b - zb) = sum ab - za * sum (b - zb) - zb * sum a

For weights `b`, the middle term is worked out when they are loaded. The last one needs a kernel of
its own, but the zero point of weights is usually 0. 8-bit floats have none, and f32 sums.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rocfuse.dialects.ops.contractions import QUANTIZED_CONV, QUANTIZED_MATMUL
from rocfuse.dialects.ops.rules import require, require_equal
from rocfuse.frontends.vocabulary.operations import (
    along,
    cast,
    expand,
    flip,
    narrow,
    pad,
    reduce,
    repeat,
    reshape,
    transpose,
)
from rocfuse.frontends.vocabulary.quantization import Quantized
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant
from rocfuse.types.datatypes import BYTES, DType

Window = Mapping[str, Any]
"""The attributes of a convolution."""


def matmul(a: Quantized, b: Quantized, bias: Tensor | None = None) -> Quantized:
    """Both have rank 2 or more. The bias is in units of the sums."""
    a, b = _operands(a, b)
    require(not a.varies_along(-1), "needs one scale and zero point for each row of its left side")
    require(not b.varies_along(-2), "needs one scale and zero point for each column on its right")
    sums = apply(QUANTIZED_MATMUL, a.values, b.values)
    if b.zero is not None:
        sums -= _wide(b.zero) * reduce("sum", _wide(a.values), [-1])
    if a.zero is not None:
        bias = _less(bias, _wide(a.zero) * _centred_sums(b, [-2]))
    return Quantized(sums if bias is None else sums + bias, _times(a.scale, b.scale))


def conv(x: Quantized, w: Quantized, bias: Tensor | None, window: Window) -> Quantized:
    """The image has one zero point, which pads it. The bias is a vector in units of the sums."""
    x, w = _operands(x, w)
    padding = x.zero and cast(x.zero, x.values.dtype)
    sums = apply(QUANTIZED_CONV, x.values, w.values, padding, **window)
    (filters, *taps), group = w.values.shape, window["group"]
    inner = range(1, sums.rank)
    require(not w.varies_along(*inner), "needs one scale and zero point for each filter")

    def per_filter(factor: Tensor) -> Tensor:
        return along(factor, 1, sums.rank) if factor.rank else factor

    if bias is not None:
        require_equal(bias.shape, [filters], f"needs a bias of {filters} elements")
        bias = per_filter(bias)
    if w.zero is not None:
        ones = expand(constant(1, DType.I8), (group, *taps))
        totals = apply(QUANTIZED_CONV, x.values, ones, padding, **window)
        totals = repeat(totals, 1, filters // group) if 1 < group < filters else totals
        sums -= per_filter(_wide(w.zero)) * totals
    if x.zero is not None:
        bias = _less(bias, _wide(x.zero) * per_filter(_centred_sums(w, inner)))
    scale = _times(x.scale, w.scale and per_filter(w.scale))
    return Quantized(sums if bias is None else sums + bias, scale)


def conv_transpose(x: Quantized, w: Quantized, window: Window, shape: Sequence[int]) -> Quantized:
    """The outputs that lie a stride apart are a convolution of their own, with its share of taps.

    `shape` is that of the result. There may be no dilation.
    """
    x, w = _operands(x, w)
    strides, group, rank = window["strides"], window["group"], len(window["strides"])
    filters, per_phase = _filters_by_phase(w, strides, group), math.prod(strides)
    taps, leads = filters.values.shape[2:], window["pads"][:rank]
    axes = list(zip(leads, shape[2:], strides, x.values.shape[2:]))
    trails = [max(0, -((s * n - lead - wanted) // s)) for lead, wanted, s, n in axes]
    ones = (1,) * rank
    plain = {"kernel_shape": taps, "strides": ones, "dilations": ones, "group": group}
    phases = conv(x, filters, None, {**plain, "pads": (*(n - 1 for n in taps), *trails)})

    extents = phases.values.shape[2:]
    sums = reshape(phases.values, (*shape[:2], *strides, *extents))
    sums = transpose(sums, (0, 1, *(n for k in range(2, 2 + rank) for n in (k + rank, k))))
    sums = reshape(sums, (*shape[:2], *(n * stride for n, stride in zip(extents, strides))))
    for axis, lead in enumerate(leads, 2):
        sums = narrow(sums, axis, lead, shape[axis])
    if (scale := phases.scale) is not None and scale.size > 1:
        scale = along(narrow(reshape(scale, (shape[1], per_phase)), 1, 0, 1), 1, sums.rank)
    return Quantized(sums, scale)


def _filters_by_phase(w: Quantized, strides: Sequence[int], group: int) -> Quantized:
    """Turn [channels, filters, *taps] into [filters * phases, channels, *taps of a phase]."""
    values, rank = w.values, len(strides)
    channels, filters, *sizes = values.shape
    taps = [-(-size // stride) for size, stride in zip(sizes, strides)]
    widths = [n * stride - size for n, stride, size in zip(taps, strides, sizes)]
    for axis, width in enumerate(widths, 2):
        values = pad(values, axis, 0, width)
    if w.zero is not None and any(widths):
        # A tap that is not there has to be worth nothing, as the zero point is.
        real = expand(values.like(1), sizes)
        for axis, width in enumerate(widths):
            real = pad(real, axis, 0, width)
        values += (1 - real) * w.zero
    split = (n for pair in zip(taps, strides) for n in pair)
    values = reshape(values, (group, channels // group, filters, *split))
    phases, within = range(4, 4 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    values = transpose(values, (0, 2, *phases, 1, *within))
    values = reshape(values, (group * filters * math.prod(strides), channels // group, *taps))
    for axis in range(2, 2 + rank):
        values = flip(values, axis)

    def spread(factor: Tensor | None) -> Tensor | None:
        if factor is None or factor.size == 1:
            return factor and reshape(factor, ())
        each = expand(reshape(factor, (filters, 1)), (group, filters, math.prod(strides)))
        return along(each, 0, values.rank)

    return Quantized(values, spread(w.scale), spread(w.zero))


def _operands(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    if a.values.dtype.is_fp8:
        require(not a.zero and not b.zero, "needs constant zero points of 0 for 8-bit floats")
        return a, b
    for x in (a.values, b.values):
        require(x.dtype in BYTES, f"needs 8-bit integers to multiply, not {x.dtype}")
    return a.signed(), b.signed()


def _wide(x: Tensor) -> Tensor:
    return cast(x, DType.I32)


def _centred_sums(b: Quantized, axes: Sequence[int]) -> Tensor:
    sums = reduce("sum", _wide(b.values), axes)
    count = math.prod(b.values.shape[axis] for axis in axes)
    return sums if b.zero is None else sums - _wide(b.zero) * count


def _less(bias: Tensor | None, correction: Tensor) -> Tensor:
    return -correction if bias is None else bias - correction


def _times(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    a, b = (x and cast(x, DType.F32) for x in (a, b))
    return a * b if a and b else a or b
