"""Normalisation."""

import math

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import Node, Rule, Rules, in_f32
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    expand,
    reduce,
    repeat,
    reshape,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.reductions import inverse_deviation, moments
from rocfuse.frontends.vocabulary.tensors import Tensor, apply


def _batch_norm(node: Node) -> list[Tensor]:
    x, scale, bias, *running = node.tensors()
    # A vector is a batch of samples of one channel.
    batch = reshape(x, (x.size, 1)) if x.rank == 1 else x
    if not node.get("spatial", 1):
        # Each element of a sample is a channel of its own.
        batch = reshape(batch, (*batch.shape[:1], math.prod(batch.shape[1:])))
        scale, bias, *running = (reshape(v, [v.size]) for v in (scale, bias, *running))
    statistics, saved, epsilon = running, [], node["epsilon"]
    # Before opset 14, a node is in training if it has outputs for the statistics.
    if node.get("training_mode", len(node.output_names) > 1):
        others = [axis for axis in range(batch.rank) if axis != 1]
        mean, variance = statistics = [reshape(m, scale.shape) for m in moments(batch, others)]
        momentum = node["momentum"]
        saved = [
            cast(cast(old, new.dtype) * momentum + new * (1 - momentum), old.dtype)
            for old, new in zip(running, statistics)
        ]
        saved += [cast(s, x.dtype) for s in (mean, inverse_deviation(variance, epsilon))]
    y = apply("hip.batch_norm", batch, scale, bias, *statistics, epsilon=epsilon)
    return [reshape(y, x.shape), *(reshape(s, node.input(3).shape) for s in saved)]


def row_statistics(x: Tensor, axis: int, epsilon: float, centred: bool) -> list[Tensor]:
    """The mean and the inverse deviation that a norm uses. Unless `centred`, the mean is 0."""
    axes = range(axis_of(x, axis), x.rank)
    if centred:
        mean, variance = moments(x, axes)
    else:
        variance = reduce("mean", (wide := widened(x)) * wide, axes)
        mean = expand(variance.like(0), variance.shape)
    return [mean, inverse_deviation(variance, epsilon)]


def _layer_norm(node: Node) -> list[Tensor]:
    x, axis, epsilon = node.x, node["axis"], node["epsilon"]
    bias = None if not node.has(2) or node.input(2).size == 0 else node.input(2)
    y = apply("hip.layer_norm", x, node.input(1), bias, axis=axis, epsilon=epsilon)
    if node.wanted == [0]:
        return [y]
    statistics = row_statistics(x, axis, epsilon, centred=True)
    return [y, *(cast(s, dtype_of(node["stash_type"])) for s in statistics)]


def rms_norm(node: Node) -> Tensor:
    """The result has the type of the scale."""
    x, scale = node.x, node.input(1)
    if x.dtype != scale.dtype:
        x = cast(x, scale.dtype) if x.dtype.bits < scale.dtype.bits else widened(x)
    y = apply("hip.rms_norm", x, scale, axis=node["axis"], epsilon=node["epsilon"], stash_type=1)
    return cast(y, scale.dtype)


def _group_norm(node: Node) -> Tensor:
    x, *affine = node.tensors()
    groups = node["num_groups"]
    require(x.rank >= 2 and groups >= 1, f"cannot make {groups} groups of {x.type}")
    if node.version < 21:
        # There was once a scale and a bias for each group, not each channel.
        affine = [repeat(reshape(v, [groups]), 0, x.shape[1] // groups) for v in affine]
    epsilon = node["epsilon"]
    return apply("hip.group_norm", x, *affine, groups=groups, channels_last=0, epsilon=epsilon)


def _lp_norm(node: Node) -> Tensor:
    x, axes = node.x, [node["axis"]]
    norm = reduce("sum", abs(x), axes) if node["p"] == 1 else reduce("l2", x, axes)
    return where(norm.equals(0), 0, x / norm)


def _mean_variance_norm(node: Node) -> Tensor:
    """ONNX's older definitions subtract two squares, which cancel unless the mean is small."""
    x = node.x
    # Before opset 9 the op is ONNX Runtime's, with flags in place of the axes.
    axes = node.get("axes", (0, 1, 2, 3) if node.get("across_channels") else (0, 2, 3))
    is_default = tuple(axes) in ((0, 2, 3), (0, 1, 2, 3))  # which suit any rank in onnxruntime
    axes = [n for n in axes if n < x.rank] if is_default else axes or range(x.rank)
    # Its epsilon is too small to hide the mean's rounding in flat data, so it is centred twice.
    x = x - reduce("mean", x, axes)
    mean, variance = moments(x, axes)
    if not node.get("normalize_variance", 1):
        return x - mean
    return (x - mean) / (apply("hip.sqrt", variance) + float(node.get("epsilon", 1e-9)))


RULES: Rules = {
    "BatchNormalization": _batch_norm,
    # ONNX Runtime had this op, in ONNX's own domain, before opset 17 did.
    "LayerNormalization": Rule(
        _layer_norm, defaults={"axis": -1, "epsilon": 1e-5, "stash_type": 1}
    ),
    "RMSNormalization": rms_norm,
    "InstanceNormalization": lambda node: apply(
        "hip.instance_norm", *node.tensors(), epsilon=node["epsilon"]
    ),
    "GroupNormalization": _group_norm,
    "LpNormalization": Rule(in_f32(_lp_norm), {"p": (1, 2)}),
    "MeanVarianceNormalization": Rule(
        in_f32(_mean_variance_norm), defaults={"across_channels": 0, "normalize_variance": 1}
    ),
    "LRN": lambda node: apply("hip.lrn", node.x, **node.attributes),
}
