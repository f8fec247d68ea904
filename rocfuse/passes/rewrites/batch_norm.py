"""Folds a batch norm into the convolution before it."""

from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import has_one_use
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph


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


RULES = (batch_norm_into_conv,)
