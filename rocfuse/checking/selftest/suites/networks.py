"""Graphs of many kernels: a residual network, and fused graphs against unfused ones."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from rocfuse import mlir
from rocfuse.checking.compare import Expectation
from rocfuse.checking.reference.evaluator import evaluate
from rocfuse.checking.selftest.graphs import Body, conv, graph, main_graph, relu
from rocfuse.checking.selftest.recipe import Named, Recipe, random_arrays
from rocfuse.dialects import constants
from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir
from rocfuse.types.datatypes import DType

_TOLERANCES = {DType.F32: 1e-4, DType.F16: 1e-2}
"""Tolerances relative to the largest output. The reference's bounds widen too much with depth."""


def cases() -> Iterator[Named]:
    for dtype in _TOLERANCES:
        yield f"network/residual/{dtype}", partial(_classified, dtype)
    graphs: dict[str, tuple[Body, tuple[str, ...]]] = {
        "gate/f16": (_gate, ("2x16x23x24xf16", "16x1x1xf16", "2x16x23x24xf16")),
        "gate/bf16": (_gate, ("67x131xbf16", "131xbf16", "67x131xbf16")),
        "casts": (_casts, ("67x131xf32", "131x67xf32")),
        "attention": (_attention, ("2x40x32xf16",) * 3),
        "residual": (_residual_network, ("1x3x32x32xf16",)),
    }
    for name, (body, types) in graphs.items():
        yield f"same-bits/{name}", partial(_fused_and_unfused, body, *types)


def _classified(dtype: DType) -> Recipe:
    inputs = random_arrays(f"2x3x32x32x{dtype}")
    module = graph(_residual_network, *inputs)
    [scores] = evaluate(main_graph(module), inputs)
    wide = scores.astype(np.float64)
    slack = _TOLERANCES[dtype] * np.abs(wide).max()
    return Recipe(module, inputs, [Expectation(scores, wide - slack, wide + slack)])


def _fused_and_unfused(body: Body, *types: str) -> Recipe:
    return Recipe(graph(body, *types), random_arrays(*types), None)


def _residual_network(b: Builder, image: ir.Value) -> ir.Value:
    generator, numbers = np.random.default_rng(1), itertools.count()
    source = mlir.type_of(image)

    def weight(*shape: int) -> ir.Value:
        values = generator.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
        return constants.create(values.astype(source.dtype.numpy), f"weight{next(numbers)}")

    def layer(x: ir.Value, channels: int, size: int, stride: int = 1) -> ir.Value:
        filters = weight(channels, mlir.type_of(x).shape[1], size, size)
        return conv(b, x, filters, weight(channels), stride, pad=size // 2)

    window = {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1,) * 4, "dilations": (1, 1)}
    x = relu(b, layer(image, 16, 3))
    x = b.op("hip.pool", x, pool_mode=1, ceil_mode=0, storage_order=0, **window)
    for channels, stride in ((16, 1), (32, 2)):
        branch = layer(relu(b, layer(x, channels, 3, stride)), channels, 3)
        x = relu(b, b.op("hip.add", branch, x if stride == 1 else layer(x, channels, 1, stride)))
    features = b.reshape(b.op("hip.global_pool", x, mode=0), (source.shape[0], 32))
    return b.op("hip.gemm", features, weight(10, 32), weight(10), transB=1)


def _gate(b: Builder, x: ir.Value, bias: ir.Value, y: ir.Value) -> ir.Value:
    return b.op("hip.add", b.op("hip.mul", b.op("hip.silu", b.op("hip.add", x, bias)), y), x)


def _casts(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    product = b.cast(b.op("hip.mul", x, b.transpose(y, (1, 0))), DType.F16)
    return b.op("hip.div", b.cast(b.op("hip.gelu", product), DType.F32), x)


def _attention(b: Builder, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    scores = b.op("hip.mul", b.op("hip.matmul", q, k, transB=1), b.scalar(0.177, DType.F16))
    return b.op("hip.add", b.op("hip.matmul", b.op("hip.miopen.softmax", scores), v), q)
