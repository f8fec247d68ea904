"""Moves ops on weights from the GPU, in every run, to the host, once."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.dialects.ops.contractions import turns_filters
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import Graph, GraphPass, Node, is_constant
from rocfuse.passes.rewrites.replay import packable

__all__ = ["PackWeights", "is_constant"]


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Mark the ops on constants that the host evaluates when weights are loaded."""

    name: ClassVar[str] = "pack-weights"

    def rewrite_graph(self, graph: Graph) -> None:
        for node in packable(graph.nodes()):
            if not node.is_constant:
                node.operation.attributes[dispatch.PACKED] = ir.UnitAttr.get()
        for node in graph.nodes():
            if node.op and turns_filters(node.op) and graph.node(node.op.inputs[1]) is None:
                _copy_filters(graph, node)


def _copy_filters(graph: Graph, conv: Node) -> None:
    """Weights that are an input are packed in every run: `--assign-layouts` turns their copy."""
    filters = conv.operation.operands[2]
    with graph.before(conv):
        same = tuple(range(filters.type.rank))
        conv.operation.operands[2] = graph.build.op("hip.transpose", filters, perm=same)
    conv.forget_view()
