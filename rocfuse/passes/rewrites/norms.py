"""Recognises norms that are spelled out op by op, and folds batch norms into convolutions.

Each rule takes one step, and the sweep chains them. A layer norm is first found as the RMS norm
of `x - mean(x)`, with a scale of 1; then it takes in the centring, the scale, the bias and any
casts. Inner values that something else uses are left for it.
"""

import math
from dataclasses import dataclass

import numpy as np

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES, has_one_use
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import (
    Statistic,
    aligned,
    as_power,
    averaged,
    either_order,
    squared,
    unreshaped,
    unwidened,
)
from rocfuse.types.datatypes import DType
from rocfuse.types.extents.symbolic import possibly, symbols_in


@dataclass(frozen=True)
class _Deviation:
    """`sqrt(mean(x * x) + epsilon)`, over the axes from `axis` on."""

    x: ir.Value
    axis: int
    epsilon: float


@rule("hip.mul", "hip.div")
def rms_norm(graph: RewriteGraph, op: Op) -> ir.Value | None:
    if not op.result.dtype.is_float:
        return None
    for x, divisor, scale in _readings(graph, op):
        found = _deviation(graph, divisor, 0.5 if op.name == "hip.div" else -0.5)
        if found is None:
            continue
        forms = (found.x, unwidened(graph, found.x))
        if scale is None and x not in forms and (product := graph.producer(x, "hip.mul")):
            x, scale = next((pair for pair in either_order(product) if pair[0] in forms), (x, None))
        if x in forms and mlir.type_of(x) == op.result:
            scale = graph.build.scalar(1, op.result.dtype) if scale is None else scale
            return graph.build.op(
                "hip.rms_norm", x, scale, axis=found.axis, epsilon=found.epsilon, stash_type=1
            )
    return None


def _readings(graph: RewriteGraph, op: Op) -> list[tuple[ir.Value, ir.Value, ir.Value | None]]:
    """The ways to see `op` as x, a statistic, and a scale that was put on the statistic first."""
    readings: list[tuple[ir.Value, ir.Value, ir.Value | None]] = []
    for x, other in either_order(op):
        readings.append((x, other, None))
        if op.name == "hip.mul" and (product := graph.producer(other, "hip.mul")):
            readings += [(x, statistic, scale) for statistic, scale in either_order(product)]
    return readings


def _deviation(graph: RewriteGraph, value: ir.Value, exponent: float) -> _Deviation | None:
    """Match `value` as `(mean(x * x) + epsilon) ** exponent`."""
    cast = graph.producer(value, "hip.cast")
    is_rounded = cast is not None and cast.types[0].dtype is DType.F32
    base, found = as_power(graph, cast.inputs[0] if cast and is_rounded else value)
    guarded = graph.producer(unreshaped(graph, base), "hip.add")
    readings = (
        [(x, graph.number(y)) for x, y in either_order(guarded)] if guarded else [(base, 0.0)]
    )
    for variance, epsilon in readings if found == exponent else ():
        # The attribute is an f32.
        if epsilon is None or not 0 <= epsilon <= 1 or float(np.float32(epsilon)) != epsilon:
            continue
        mean = averaged(graph, variance)
        if mean and mean.lines_up(value) and (x := squared(graph, mean.of)) is not None:
            axis = _trailing_axis(mean)
            return None if axis is None else _Deviation(x, axis, epsilon)
    return None


def _trailing_axis(statistic: Statistic) -> int | None:
    """The first of the reduced axes, counted from the end, if they are the last ones."""
    axes, rank = statistic.rows.axes, len(statistic.rows.shape)
    return axes[0] - rank if axes == tuple(range(axes[0], rank)) else None


@rule("hip.rms_norm")
def layer_norm(graph: RewriteGraph, op: Op) -> ir.Value | None:
    centred = graph.producer(op.inputs[0], "hip.sub")
    if centred is None or centred.types[0] != op.result:
        return None
    x, centre = centred.inputs
    mean, rank = averaged(graph, centre), op.result.rank
    if mean is None or mean.of != x or not mean.lines_up(centre):
        return None
    if _trailing_axis(mean) != op["axis"] % rank - rank:
        return None
    return graph.build.op("hip.layer_norm", x, op.inputs[1], axis=op["axis"], epsilon=op["epsilon"])


@rule("hip.mul", "hip.add")
def scale_or_bias_into_norm(graph: RewriteGraph, op: Op) -> ir.Value | None:
    for y, parameter in either_order(op):
        norm = graph.producer(y, "hip.layer_norm", "hip.rms_norm")
        if norm is None or norm.has(2) or norm.result != op.result or not has_one_use(y):
            continue
        rank = op.result.rank
        rows = math.prod(aligned(mlir.type_of(parameter).shape, rank)[: norm["axis"] % rank])
        if possibly(rows != 1):
            continue
        if op.name == "hip.mul" and graph.number(norm.inputs[1]) == 1:
            return graph.rebuilt(norm, [norm.inputs[0], parameter])
        if op.name == "hip.add" and norm.name == "hip.layer_norm":
            return graph.rebuilt(norm, [*norm.inputs[:2], parameter])
    return None


@rule(*RESHAPES)
def group_norm(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """Match an instance norm over [N, groups, ...] between two reshapes."""
    norm = graph.producer(op.inputs[0], "hip.instance_norm")
    if norm is None or not graph.producer(norm.inputs[0], *RESHAPES) or op.result.size == 0:
        return None
    shape, (images, groups) = op.result.shape, norm.result.shape[:2]
    is_grouped = len(shape) >= 2 and shape[0] == images and shape[1] % groups == 0
    if not is_grouped or symbols_in(groups) or not has_one_use(op.inputs[0]):
        return None
    build = graph.build

    def per_channel(per_group: ir.Value) -> ir.Value:
        if (number := graph.number(per_group)) is not None:
            return build.expand(build.scalar(number, mlir.type_of(per_group).dtype), shape[1:2])
        repeated = build.expand(build.reshape(per_group, (groups, 1)), (groups, shape[1] // groups))
        return build.reshape(repeated, shape[1:2])

    return build.op(
        "hip.group_norm",
        build.reshape(norm.inputs[0], shape),
        *map(per_channel, norm.inputs[1:]),
        groups=groups,
        channels_last=0,
        epsilon=norm["epsilon"],
    )


@rule("hip.mul", "hip.add")
def scale_or_bias_into_group_norm(graph: RewriteGraph, op: Op) -> ir.Value | None:
    for y, parameter in either_order(op):
        norm = graph.producer(y, "hip.group_norm")
        if norm is None or norm["channels_last"] or norm["activation"] or not has_one_use(y):
            continue
        x, scale, bias = norm.inputs
        channels, rank = norm.result.shape[1], norm.result.rank
        per_channel = (1, channels) + (1,) * (rank - 2)
        if norm.result != op.result or aligned(mlir.type_of(parameter).shape, rank) != per_channel:
            continue
        # What the new parameter replaces, or else is combined with when weights are loaded.
        old = {1: (scale, 1), 2: (bias, 0)} if op.name == "hip.mul" else {2: (bias, 0)}
        combined = [value for value, neutral in old.values() if graph.number(value) != neutral]
        if combined and not all(map(graph.is_static, [parameter, *combined])):
            continue
        build, inputs = graph.build, [x, scale, bias]
        vector = build.reshape(parameter, (channels,))
        for n, (value, _) in old.items():
            if value in combined:
                wide = op.result.dtype.widened
                inputs[n] = build.op(op.name, build.cast(value, wide), build.cast(vector, wide))
            elif n == min(old):
                inputs[n] = vector
        return graph.rebuilt(norm, inputs)
    return None


@rule("hip.batch_norm")
def batch_norm_into_conv(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """With f = scale / sqrt(variance + epsilon): conv(x, w) * f + ((b - mean) * f + bias).

    The factor goes on the sums, since w * f might not fit the weights' type. The arithmetic is left
    as ops on the statistics, so that it follows them when they are bound anew.
    """
    conv = graph.producer(op.inputs[0], "hip.conv")
    if conv is None or not has_one_use(op.inputs[0]):
        return None
    if not all(map(graph.is_static, [*conv.data_inputs()[1:], *op.inputs[1:]])):
        return None
    build, wide = graph.build, op.result.dtype.widened
    scale, bias, mean, variance = (build.cast(x, wide) for x in op.inputs[1:])
    deviation = build.op(
        "hip.sqrt", build.op("hip.add", variance, build.scalar(op["epsilon"], wide))
    )
    factor = build.op("hip.div", scale, deviation)
    if conv.has(2):
        mean = build.op("hip.sub", mean, build.cast(conv.inputs[2], wide))
    bias = build.op("hip.sub", bias, build.op("hip.mul", mean, factor))
    if conv.has(3):
        factor = build.op("hip.mul", conv.inputs[3], factor)
    return graph.rebuilt(conv, [*conv.inputs[:2], bias, factor])


@rule("hip.cast")
def casts_into_op(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """These ops compute in f32 whatever their type, so casts around them add nothing."""
    inner = graph.producer(op.inputs[0], *_COMPUTING_IN_F32)
    if inner is None or not op.result.dtype.is_narrow_float or not has_one_use(op.inputs[0]):
        return None
    x = unwidened(graph, inner.inputs[0])
    return graph.rebuilt(inner, [x, *inner.inputs[1:]]) if mlir.type_of(x) == op.result else None


_COMPUTING_IN_F32 = (
    *(f"hip.{kind}_norm" for kind in ("layer", "rms", "group", "instance")),
    *("hip.miopen.softmax", "rocfuse.softmax", "hip.gelu"),
)
