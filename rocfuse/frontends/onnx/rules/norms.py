"""Normalisation."""

from rocfuse.dialects.ops.rules import require
from rocfuse.frontends.onnx.loading import dtype_of
from rocfuse.frontends.onnx.node import Node, Rule, Rules, in_f32
from rocfuse.frontends.vocabulary.operations import (
    axis_of,
    cast,
    reduce,
    repeat,
    reshape,
    where,
    widened,
)
from rocfuse.frontends.vocabulary.reductions import moments
from rocfuse.frontends.vocabulary.tensors import Tensor, apply


def _batch_norm(node: Node) -> list[Tensor]:
    x, scale, bias, *running = node.tensors()
    # A vector is a batch of samples of one channel.
    batch = reshape(x, (x.size, 1)) if x.rank == 1 else x
    statistics, updated = running, []
    if node.get("training_mode"):
        others = [axis for axis in range(batch.rank) if axis != 1]
        statistics = [reshape(moment, scale.shape) for moment in moments(batch, others)]
        momentum = node["momentum"]
        updated = [
            cast(cast(old, new.dtype) * momentum + new * (1 - momentum), old.dtype)
            for old, new in zip(running, statistics)
        ]
    y = apply("hip.batch_norm", batch, scale, bias, *statistics, epsilon=node["epsilon"])
    return [reshape(y, x.shape), *updated]


def _layer_norm(node: Node) -> list[Tensor]:
    x, axis, epsilon = node.x, node["axis"], node["epsilon"]
    y = apply("hip.layer_norm", x, node.input(1), node.optional(2), axis=axis, epsilon=epsilon)
    if len(node.output_names) == 1:
        return [y]
    mean, variance = moments(x, range(axis_of(x, axis), x.rank))
    inverse_deviation = apply("hip.reciprocal", apply("hip.sqrt", variance + epsilon))
    return [y, *(cast(s, dtype_of(node["stash_type"])) for s in (mean, inverse_deviation))]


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


RULES: Rules = {
    "BatchNormalization": Rule(_batch_norm, {"spatial": (1,)}),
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
    "LRN": lambda node: apply("hip.lrn", node.x, **node.attributes),
}
