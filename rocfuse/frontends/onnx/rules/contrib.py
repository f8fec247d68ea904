"""Ops that ONNX Runtime's optimiser writes into models, and that ONNX has no schema for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rocfuse.frontends.onnx.node import Node, Rule, Rules
from rocfuse.frontends.onnx.rules import quantization
from rocfuse.frontends.onnx.rules.contractions import matmul, swap_last
from rocfuse.frontends.onnx.rules.layout import trilu
from rocfuse.frontends.onnx.rules.norms import rms_norm, row_statistics
from rocfuse.frontends.onnx.rules.resampling import GRID_SAMPLE
from rocfuse.frontends.vocabulary.operations import cast, transpose
from rocfuse.frontends.vocabulary.tensors import Tensor, apply
from rocfuse.types.datatypes import DType


def _skip_sum(node: Node, bias: int) -> Tensor:
    total = node.x + node.input(1)
    return total + node.input(bias) if node.has(bias) else total


def _with_sum(node: Node, y: Tensor, total: Tensor, centred: bool) -> list[Tensor]:
    statistics = row_statistics(total, -1, node["epsilon"], centred)
    return [y, *(cast(s, DType.F32) for s in statistics), total]


def _skip_layer_norm(node: Node) -> list[Tensor]:
    total = _skip_sum(node, bias=4)
    y = apply("hip.layer_norm", total, node.input(2), node.optional(3), epsilon=node["epsilon"])
    return _with_sum(node, y, total, centred=True)


def _skip_rms_norm(node: Node) -> list[Tensor]:
    total = _skip_sum(node, bias=3)
    y = apply("hip.rms_norm", total, node.input(2), axis=-1, epsilon=node["epsilon"], stash_type=1)
    return _with_sum(node, y, total, centred=False)


def _simplified_layer_norm(node: Node) -> list[Tensor]:
    if node.wanted == [0]:
        return [rms_norm(node)]
    _, inverse = row_statistics(node.x, node["axis"], node["epsilon"], centred=False)
    return [rms_norm(node), cast(inverse, node.dtype("stash_type", DType.F32))]


def _fused_matmul(node: Node) -> Tensor:
    operands = []
    for x, side in ((node.x, "A"), (node.input(1), "B")):
        if node[f"transBatch{side}"] and x.rank > 2:
            x = transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        operands.append(swap_last(x) if node[f"trans{side}"] else x)
    a, b = operands
    # On the sums, alpha can take neither an operand nor the unscaled product out of f16's range.
    return matmul(a, b, scale=node["alpha"])


def _rule(convert: Callable[[Node], Any], **defaults: Any) -> Rule:
    return Rule(convert, defaults=defaults)


_MICROSOFT = {
    "Gelu": _rule(lambda node: apply("hip.gelu", node.x)),
    "BiasGelu": _rule(lambda node: apply("hip.bias_gelu", node.x, node.input(1))),
    "FastGelu": _rule(lambda node: apply("hip.fast_gelu", node.x, node.optional(1))),
    "QuickGelu": _rule(lambda node: apply("hip.swish", node.x, alpha=node["alpha"]), alpha=1.702),
    "BiasAdd": _rule(lambda node: node.x + node.input(1) + node.input(2)),
    "SkipLayerNormalization": _rule(_skip_layer_norm, epsilon=1e-12),
    "SkipSimplifiedLayerNormalization": _rule(_skip_rms_norm, epsilon=1e-12),
    "FusedMatMul": _rule(
        _fused_matmul, alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0
    ),
    "Trilu": _rule(trilu, upper=1),
    "GridSample": replace(
        GRID_SAMPLE, defaults={"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0}
    ),
    "QuantizeLinear": _rule(quantization.quantize, axis=1),
    "DequantizeLinear": _rule(quantization.dequantize, axis=1),
}

RULES: Rules = {
    **{f"com.microsoft.{op_type}": rule for op_type, rule in _MICROSOFT.items()},
    # ONNX Runtime puts this one in ONNX's own domain.
    "SimplifiedLayerNormalization": _rule(
        _simplified_layer_norm, axis=-1, epsilon=1e-5, stash_type=1
    ),
}
