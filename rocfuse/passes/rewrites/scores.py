"""Keeps scores finite in f16, where Q times K may overflow before it is scaled.

This is for attention that stays spelled out, as it does if its weights are returned.
"""

from rocfuse.dialects import table
from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import has_one_use
from rocfuse.dialects.ops.contractions import SCALE
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, scaling
from rocfuse.types.datatypes import DType


@rule("hip.mul", "hip.div")
def scale_into_scores(graph: RewriteGraph, op: Op) -> ir.Value | None:
    scaled = scaling(graph, op) if op.result.dtype is DType.F16 else None
    if scaled is None:
        return None
    scores, factor = scaled
    product = graph.producer(scores, "hip.matmul")
    if product and abs(factor) < 1 and _leads_to_softmax(graph, scores):
        return graph.rebuilt(product, product.inputs, **{SCALE: product[SCALE] * factor})
    return None


def _leads_to_softmax(graph: RewriteGraph, value: ir.Value) -> bool:
    """Follow the value through the scale, and through any masks, casts and views."""
    for _ in range(2 * LONGEST_IDIOM):
        if not has_one_use(value):
            break
        [user] = graph.users(value)
        if user.op is None or user.op.kind not in (Kind.POINTWISE, Kind.VIEW):
            return user.name in table.names_with(Trait.SOFTMAX)
        value = user.results[0]
    return False


RULES = (scale_into_scores,)
