"""Softmax and the norms."""

import math

import numpy as np

from rocfuse.checking.reference.ball import Ball
from rocfuse.checking.reference.functions import sigmoid
from rocfuse.checking.reference.reductions import Axes
from rocfuse.checking.reference.rule import ReferenceNode, ReferenceRule
from rocfuse.types.datatypes import Array


def softmax(x: Ball, axis: int) -> Ball:
    # Any shift gives the same quotient, so the error of this one does not matter.
    peak: Array = x.value.max(axis, keepdims=True, initial=-np.inf)
    weights = (x - peak).exp()
    return weights / weights.sum((axis,))


def _axes_from(axis: int, x: Ball) -> Axes:
    return tuple(range(len(x.shape)))[axis:]


def _inverse_root_mean_square(node: ReferenceNode, x: Ball, axes: Axes) -> Ball:
    return ((x * x).mean(axes) + float(node["epsilon"])).sqrt().reciprocal()


def _standardised(node: ReferenceNode, x: Ball, axes: Axes) -> tuple[Ball, Ball, Ball]:
    """Return the standardised input, its mean and its inverse deviation."""
    mean = x.mean(axes)
    centred = x - mean
    inverse_deviation = _inverse_root_mean_square(node, centred, axes)
    return centred * inverse_deviation, mean, inverse_deviation


def _layer_norm(node: ReferenceNode, x: Ball, scale: Ball, bias: Ball | None) -> tuple[Ball, ...]:
    y, *statistics = _standardised(node, x, _axes_from(node["axis"], x))
    y = y * scale if bias is None else y * scale + bias
    return y, *(s.reshape(result.shape) for s, result in zip(statistics, node.results[1:]))


def _rms_norm(node: ReferenceNode, x: Ball, scale: Ball) -> Ball:
    return x * _inverse_root_mean_square(node, x, _axes_from(node["axis"], x)) * scale


def _skip_rms_norm(
    node: ReferenceNode, x: Ball, skip: Ball, gamma: Ball, bias: Ball | None
) -> tuple[Ball, Ball]:
    total = x + skip if bias is None else x + skip + bias
    return total * _inverse_root_mean_square(node, total, (-1,)) * gamma, total


def _along_channels(x: Ball, *vectors: Ball) -> list[Ball]:
    return [v.reshape((x.shape[1], *[1] * (len(x.shape) - 2))) for v in vectors]


def _batch_norm(node: ReferenceNode, x: Ball, *parameters: Ball) -> Ball:
    scale, bias, mean, variance = _along_channels(x, *parameters)
    return (x - mean) / (variance + float(node["epsilon"])).sqrt() * scale + bias


def _in_groups(node: ReferenceNode, x: Ball, groups: int, *parameters: Ball) -> Ball:
    """The norm of a channels-first tensor."""
    scale, bias = _along_channels(x, *parameters)
    grouped = x.reshape((x.shape[0], groups, math.prod(x.shape[1:]) // max(groups, 1)))
    return _standardised(node, grouped, (2,))[0].reshape(x.shape) * scale + bias


def _group_norm(node: ReferenceNode, x: Ball, scale: Ball, bias: Ball) -> Ball:
    channels = -1 if node["channels_last"] else 1
    first = x.moved(lambda a: np.moveaxis(a, channels, 1))
    y = _in_groups(node, first, node["groups"], scale, bias)
    y = y.moved(lambda a: np.moveaxis(a, 1, channels))
    return y * y.through(sigmoid) if node["activation"] else y


RULES = {
    "hip.miopen.softmax": ReferenceRule(lambda _, x: softmax(x, -1)),
    "rocfuse.softmax": ReferenceRule(lambda node, x: softmax(x, node["axis"])),
    "hip.layer_norm": ReferenceRule(_layer_norm),
    "hip.rms_norm": ReferenceRule(_rms_norm),
    "hip.skip_rms_norm": ReferenceRule(_skip_rms_norm),
    "hip.batch_norm": ReferenceRule(_batch_norm),
    "hip.instance_norm": ReferenceRule(
        lambda node, x, *rest: _in_groups(node, x, x.shape[1], *rest)
    ),
    "hip.group_norm": ReferenceRule(_group_norm),
}
