"""Folds a batch norm into the weights of the convolution before it."""

from rocfuse import mlir
from rocfuse.datatypes import DType
from rocfuse.dialects.definition import Op
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import Graph, has_one_use


@rule("hip.batch_norm")
def batch_norm_into_conv(graph: Graph, op: Op) -> ir.Value | None:
    """With f = scale / sqrt(variance + epsilon): conv(x, w * f, (b - mean) * f + bias).

    The arithmetic is left as ops on the weights, so that it follows them when they are bound anew.
    """
    conv = graph.producer(op.inputs[0], "hip.conv")
    if conv is None or not has_one_use(op.inputs[0]):
        return None
    if not all(map(graph.is_static, [*conv.data_inputs()[1:], *op.inputs[1:]])):
        return None
    build, dtype = graph.build, op.result.dtype
    wide = DType.F64 if dtype is DType.F64 else DType.F32
    scale, bias, mean, variance = (build.cast(x, wide) for x in op.inputs[1:])
    deviation = build.op(
        "hip.sqrt", build.op("hip.add", variance, build.scalar(op["epsilon"], wide))
    )
    factor = build.op("hip.div", scale, deviation)

    filters, *others = mlir.type_of(conv.inputs[1]).shape
    per_filter = build.reshape(factor, (filters, *(1 for _ in others)))
    weights = build.op("hip.mul", build.cast(conv.inputs[1], wide), per_filter)
    if conv.has(2):
        mean = build.op("hip.sub", mean, build.cast(conv.inputs[2], wide))
    bias = build.op("hip.sub", bias, build.op("hip.mul", mean, factor))
    return graph.rebuilt(
        conv, [conv.inputs[0], build.cast(weights, dtype), build.cast(bias, dtype)]
    )


RULES = (batch_norm_into_conv,)
