"""Exact rewrites of a tensor that one integer fills, such as a mask that hides nothing.

With a dynamic shape it is no constant, so folding does not reach it.
"""

from rocfuse import mlir
from rocfuse.dialects.constants import IOTA
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import RESHAPES
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.driver import rule
from rocfuse.passes.rewrites.graph import RewriteGraph
from rocfuse.types.extents.symbolic import surely


def _bit_filling(graph: RewriteGraph, x: ir.Value) -> int | None:
    """Only 0 and 1, which every type holds."""
    tensor, number = mlir.type_of(x), graph.number(x)
    is_splat = tensor.symbols and not tensor.dtype.is_float and number in (0, 1)
    return int(number or 0) if is_splat else None


def _filled(graph: RewriteGraph, op: Op, number: int) -> ir.Value:
    return graph.build.expand(graph.build.scalar(number, op.result.dtype), op.result.shape)


@rule("hip.cast", *RESHAPES)
def view_of_a_splat(graph: RewriteGraph, op: Op) -> ir.Value | None:
    bit = _bit_filling(graph, op.inputs[0])
    return None if bit is None or op.result.dtype.is_float else _filled(graph, op, bit)


@rule("hip.gather")
def gather_of_a_splat(graph: RewriteGraph, op: Op) -> ir.Value | None:
    """The indices must count up from 0 within the axis, since a bad one has to be reported."""
    if (bit := _bit_filling(graph, op.inputs[0])) is None:
        return None
    reshape = graph.producer(op.inputs[1], *RESHAPES)
    run = graph.producer((reshape.inputs[0] if reshape else op.inputs[1]), IOTA)
    if run is None or not (run["start"] == 0 and run["step"] == 1):
        return None
    fits = surely(run.result.size <= op.types[0].shape[op["axis"]])
    return _filled(graph, op, bit) if fits else None
