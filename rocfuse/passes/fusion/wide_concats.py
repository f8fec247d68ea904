"""A concat with more inputs than a kernel can be passed becomes a concat of concats."""

from collections.abc import Sequence

from rocfuse import mlir
from rocfuse.dialects.builder import Builder
from rocfuse.mlir import ir
from rocfuse.passes.fusion.by_cost.state import MOST_BUFFERS
from rocfuse.passes.fusion.graph import FusionNode, Graph

_MOST_PARTS = MOST_BUFFERS - 1


def without_wide_concats(graph: Graph) -> Graph:
    """`graph` itself if it has none, and otherwise the graph of the rewritten block."""
    wide = [n for n in graph.nodes if n.name == "tensor.concat" and len(n.inputs) > _MOST_PARTS]
    if not wide:
        return graph
    for node in wide:
        _split(node)
    return Graph(graph.function, mlir.ops_in(graph.terminator.operation.block))


def _split(node: FusionNode) -> None:
    assert node.op is not None
    axis, build = node.op["dim"], Builder(None)
    parts: Sequence[ir.Value] = list(node.operation.operands)
    with ir.InsertionPoint(node.operation), node.location:
        while len(parts) > 1:
            starts = range(0, len(parts), _MOST_PARTS)
            parts = [build.concat(parts[n : n + _MOST_PARTS], axis) for n in starts]
    node.operation.result.replace_all_uses_with(parts[0])
    node.operation.erase()
