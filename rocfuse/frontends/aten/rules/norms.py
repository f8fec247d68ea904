"""Normalisation. The results after the first are the statistics that gradients need."""

from collections.abc import Sequence

from rocfuse.datatypes import TensorType
from rocfuse.frontends.aten.rules.operands import Rules, filled
from rocfuse.frontends.vocabulary.operations import reshape, widened
from rocfuse.frontends.vocabulary.reductions import moments
from rocfuse.frontends.vocabulary.tensors import Tensor, apply


def _inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return apply("hip.reciprocal", apply("hip.sqrt", widened(variance) + epsilon))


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
    y = apply("hip.layer_norm", x, scale or x.like(1), bias, axis=axis, epsilon=epsilon)
    mean, variance = moments(x, range(axis, x.rank))
    return [y, mean, _inverse_deviation(variance, epsilon)]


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
    affine = _per_channel(x, scale, bias)
    y = apply("hip.group_norm", x, *affine, groups=groups, channels_last=0, epsilon=epsilon)
    mean, variance = moments(reshape(x, (images, groups, channels // groups * pixels)), [2])
    statistics = mean, _inverse_deviation(variance, epsilon)
    return [y, *(reshape(statistic, (images, groups)) for statistic in statistics)]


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
    y = apply("hip.batch_norm", x, *_per_channel(x, scale, bias), mean, variance, epsilon=epsilon)
    return [y, mean, _inverse_deviation(variance, epsilon)]


RULES: Rules = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
}
