"""Keeps f32 scores of 16-bit queries and keys on the 16-bit matrix unit.

This is for attention that stays spelled out, as it does with a very large head or a `tanh` cap.
"""

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.dialects.ops.contractions import SCALE, WIDENING_MATMUL
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.operands import Viewed
from rocfuse.passes.rewrites.attention.scores import leads_to_softmax
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.datatypes import DType


def multiply_scores_narrow(graph: RewriteGraph) -> bool:
    """Run this after the rules, which would have fused them. Return whether anything changed."""
    changed = False
    for node in graph.nodes():
        op = node.op if node.name == "hip.matmul" else None
        if op and (operands := _narrow_operands(graph, op, node.results[0])):
            with graph.before(node):
                narrow = (x.over(graph, x.source) for x in operands)
                transposes = {name: op[name] for name in ("transA", "transB")}
                scores = graph.build.op(WIDENING_MATMUL, *narrow, **transposes)
            graph.replace(node.results[0], scores)
            changed = True
    return changed


def _narrow_operands(graph: RewriteGraph, op: Op, scores: ir.Value) -> list[Viewed] | None:
    """Products of 16-bit floats are exact in f32, so only the order of the sum changes."""
    if op.result.dtype is not DType.F32 or op[SCALE] != 1 or op.perf_config is not None:
        return None
    if not leads_to_softmax(graph, scores):
        return None
    operands = [Viewed.of(graph, x) for x in op.inputs]
    q, k = (mlir.type_of(x.source).dtype for x in operands)
    return operands if q is k and q.is_narrow_float else None
