"""Keeps narrowed weights within their new type's range, whichever weights are bound.

A factor that does not fit spoils products that do. So it is rescaled where its op has a scale that
can make up for that, and is otherwise checked as it is loaded.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import OpNode
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.datatypes import DType

_LIMITS = {"hip.max": 2.0**-100, "hip.min": 2.0**100}
"""Bounds on the divisor of a filter, which may be all zeros or hold an infinity."""


def has_scaled_filters(op: Op, weights: Container[ir.Value]) -> bool:
    """Whether it is a convolution whose filters and scale are both made as weights are loaded."""
    if op.name != "hip.conv" or not op.has(3) or op.types[1].size == 0:
        return False
    return op.inputs[1] in weights and op.inputs[3] in weights


def with_unit_filters(graph: RewriteGraph, node: OpNode, op: Op) -> Op:
    """Divides each filter by its largest element, and multiplies its scale by that."""
    build, (x, filters, bias, scale), shape = graph.build, op.inputs, op.types[1].shape
    with graph.before(node):
        sizes = build.op("hip.max", filters, build.op("hip.neg", filters))
        largest = build.op("hip.reduce_max", sizes, build.integers(range(1, len(shape))))
        for name, limit in _LIMITS.items():
            largest = build.op(name, largest, build.scalar(limit, DType.F32))
        filters = build.op("hip.div", filters, largest)
        scale = build.op("hip.mul", scale, build.reshape(largest, shape[:1]))
    node.operation.operands[2], node.operation.operands[4] = filters, scale
    return replace(op, inputs=[x, filters, bias, scale])


def checks(ops: Iterable[Op], weights: Container[ir.Value]) -> dict[ir.Value, str]:
    """Give the `rocfuse.must_fit` for the cast of each weight that `ops` multiply by.

    One tiny factor gives a tiny result, but a sum of many such products need not be tiny.
    """
    found: dict[ir.Value, str] = {}
    for op in ops:
        for x in (x for x in op.data_inputs() if x in weights):
            if op.kind is Kind.CONTRACTION and x in op.inputs[:2]:
                found[x] = "range"
            elif op.kind in (Kind.CONTRACTION, Kind.RECURRENCE) or Trait.MULTIPLYING in op.traits:
                found.setdefault(x, "overflow")
    return found
