"""Attention's own scale is a literal, so the queries take one that is learned for each head.

In f16 they could then overflow where the scores would not, unless they have unit length.
"""

from collections.abc import Callable
from functools import partial

from rocfuse import mlir
from rocfuse.dialects.definition import Op
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.attention.guards import Guard
from rocfuse.passes.rewrites.attention.operands import Viewed
from rocfuse.passes.rewrites.attention.scores import leads_to_softmax
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.passes.rewrites.matching import LONGEST_IDIOM, either_order, reduced
from rocfuse.passes.rewrites.precision import LARGEST_F16
from rocfuse.types.datatypes import DType


@rule("hip.mul")
def factor_into_unit_queries(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """This is cosine attention, in which no element of a query comes to more than the factor."""
    return _moved(graph, op, partial(_is_normalised, graph)) if op.result.dtype.is_float else None


@rule("hip.mul", "hip.div")
def factor_into_any_queries(graph: RewriteGraph, op: Op) -> ir.Value | None:
    return _moved(graph, op, lambda _: True) if op.result.dtype in (DType.F32, DType.BF16) else None


def _moved(graph: RewriteGraph, op: Op, has_room: Callable[[ir.Value], bool]) -> ir.Value | None:
    for scores, factor in either_order(op):
        product = graph.producer(scores, "hip.matmul")
        if product is None or product.result != op.result or graph.number(factor) is not None:
            continue
        q, k = product.inputs
        is_by_head = all(n == 1 for n in mlir.type_of(factor).shape[-2:])
        if is_by_head and has_room(q) and leads_to_softmax(graph, scores):
            with scores.owner.location:  # a saved plan finds the product by it
                return graph.rebuilt(product, [graph.build.op(op.name, q, factor), k])
    return None


def _is_normalised(graph: RewriteGraph, q: ir.Value) -> bool:
    """Match `x / norm(x)`, in which a clip or a `where` may guard against a norm of zero."""
    quotient = graph.definition(Viewed.of(graph, q).source)
    if quotient and (guard := Guard.of(graph, quotient)):
        quotient = graph.definition(quotient.inputs[guard.carried])
    if quotient is None or quotient.name != "hip.div":
        return False
    x, length = quotient.inputs
    for _ in range(LONGEST_IDIOM):
        step = graph.producer(length, "hip.expand", "hip.max", "hip.min")
        if step and (step.name != "hip.min" or (graph.number(step.inputs[1]) or 0) >= LARGEST_F16):
            length = step.inputs[0]
    norm = reduced(graph, length, "hip.reduce_l2")
    return norm is not None and norm.of == x and norm.lines_up(length)
