"""Convolutions and pools."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rocfuse.dialects.ops.contractions import CHANNELS_INNERMOST, has_channel_vectors
from rocfuse.dialects.ops.rules import require, require_fixed
from rocfuse.dialects.ops.windows import AVERAGE, MAX
from rocfuse.frontends.aten.rules.operands import Rule, Rules, per_axis
from rocfuse.frontends.vocabulary.operations import along, gather, reduce, reshape, where, widened
from rocfuse.frontends.vocabulary.tensors import Tensor, apply, constant, integers
from rocfuse.types.datatypes import TensorType
from rocfuse.types.extents.symbolic import possibly

Sizes = Sequence[int]


def _geometry(rank: int, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes) -> Any:
    require_fixed([*kernel, *stride, *pad, *dilation], "a window")
    return {
        "kernel_shape": per_axis(kernel, rank),
        "strides": per_axis(stride or kernel, rank),
        "pads": per_axis(pad, rank) * 2,
        "dilations": per_axis(dilation, rank),
    }


def _convolution(
    _: TensorType,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    pad: Sizes,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    geometry = _geometry(w.rank - 2, w.shape[2:], stride, pad, dilation)
    if not is_transposed:
        # Weights that may change are worth turning channels-last in every run.
        geometry[CHANNELS_INNERMOST] = has_channel_vectors(w.shape[1], groups)
        return apply("hip.conv", x, w, bias, group=groups, **geometry)
    extras = per_axis(output_padding, w.rank - 2)
    return apply("hip.conv_transpose", x, w, bias, group=groups, output_padding=extras, **geometry)


def _pool(x: Tensor, rank: int, mode: int, **attributes: Any) -> Tensor:
    """The input may lack the axis of the batch."""
    batch = reshape(x, (1,) * (rank + 2 - x.rank) + x.shape)
    y = apply("hip.pool", batch, pool_mode=mode, storage_order=0, **attributes)
    return reshape(y, y.shape[y.rank - x.rank :])


def _max_pool(rank: int) -> Rule:
    return lambda _, x, kernel, stride, pad, dilation, ceil: _pool(
        x, rank, MAX, ceil_mode=int(ceil), **_geometry(rank, kernel, stride, pad, dilation)
    )


def _average_pool(rank: int) -> Callable[..., Tensor]:
    def rule(
        _: TensorType,
        x: Tensor,
        kernel: Sizes,
        stride: Sizes = (),
        pad: Sizes = (0,),
        ceil: bool = False,
        counts_pad: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        require(divisor is None, "is not supported with divisor_override")
        flags = {"ceil_mode": int(ceil), "count_include_pad": int(counts_pad)}
        return _pool(x, rank, AVERAGE, **flags, **_geometry(rank, kernel, stride, pad, [1]))

    return rule


def _adaptive_average_pool(out: TensorType, x: Tensor, sizes: Sizes) -> Tensor:
    require(possibly(x.size != 0), "pools an empty tensor")
    extents = x.shape[-len(sizes) :]
    require_fixed([*extents, *sizes], "an image size")
    if not any(old % new for old, new in zip(extents, sizes)):
        return _average_pool(len(sizes))(out, x, [old // new for old, new in zip(extents, sizes)])
    x = widened(x)
    for axis, new in enumerate(sizes, x.rank - len(sizes)):
        old, windows = x.shape[axis], np.arange(new)
        starts, ends = windows * old // new, -(-(windows + 1) * old // new)
        places = starts[:, None] + np.arange(max(ends - starts))
        inside = (places < ends[:, None]).reshape(places.shape + (1,) * (x.rank - 1 - axis))
        terms = where(constant(inside), gather(x, integers(np.minimum(places, old - 1)), axis), 0)
        counts = along(constant(ends - starts, x.dtype), axis, x.rank)
        x = reduce("sum", terms, [axis + 1], keep=False) / counts
    return x


RULES: Rules = {
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool(2),
    "max_pool3d_with_indices": _max_pool(3),
    "avg_pool2d": _average_pool(2),
    "avg_pool3d": _average_pool(3),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": _adaptive_average_pool,
}
