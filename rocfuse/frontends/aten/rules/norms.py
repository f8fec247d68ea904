"""Normalisation. The results after the first are the statistics that gradients need."""

from collections.abc import Sequence

import numpy as np

from rocfuse.frontends.aten.rules.operands import Rules, filled
from rocfuse.frontends.vocabulary.operations import along, cast, reshape
from rocfuse.frontends.vocabulary.reductions import inverse_deviation, moments
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType, TensorType


def _needs_f64(x: Tensor, epsilon: float) -> bool:
    """A `hip` op's epsilon is an f32, so such a norm is spelled out."""
    return x.dtype == DType.F64 and float(np.float32(epsilon)) != epsilon


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if scale is None else y * cast(scale, y.dtype)
    return y if bias is None else y + cast(bias, y.dtype)


def _on_channels(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [vector and along(vector, 1, x.rank) for vector in vectors]


def _per_channel(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    return [scale or filled(x.shape[1:2], 1, x.dtype), bias or filled(x.shape[1:2], 0, x.dtype)]


def _layer_norm(
    _: TensorType,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> list[Tensor]:
    axis = x.rank - len(shape)
    mean, variance = moments(x, range(axis, x.rank))
    inverse = inverse_deviation(variance, epsilon)
    if _needs_f64(x, epsilon):
        y = _affine((x - mean) * inverse, scale, bias)
    else:
        y = apply("hip.layer_norm", x, scale or x.like(1), bias, axis=axis, epsilon=epsilon)
    return [y, mean, inverse]


def _group_norm(
    _: TensorType,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    rows = reshape(x, (images, groups, channels // groups * pixels))
    mean, variance = moments(rows, [2])
    inverse = inverse_deviation(variance, epsilon)
    if _needs_f64(x, epsilon):
        y = _affine(reshape((rows - mean) * inverse, x.shape), *_on_channels(x, scale, bias))
    else:
        affine = _per_channel(x, scale, bias)
        y = apply("hip.group_norm", x, *affine, groups=groups, channels_last=0, epsilon=epsilon)
    return [y, *(reshape(statistic, (images, groups)) for statistic in (mean, inverse))]


def _batch_norm(
    _: TensorType,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    epsilon: float,
) -> list[Tensor]:
    inverse = inverse_deviation(variance, epsilon)
    if _needs_f64(x, epsilon):
        normal = (x - along(mean, 1, x.rank)) * along(inverse, 1, x.rank)
        y = _affine(normal, *_on_channels(x, scale, bias))
    else:
        affine = _per_channel(x, scale, bias)
        y = apply("hip.batch_norm", x, *affine, mean, variance, epsilon=epsilon)
    return [y, mean, inverse]


RULES: Rules = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
}
