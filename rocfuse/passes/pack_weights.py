"""Moves ops on weights from the GPU, in every run, to the host, once."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import Graph, GraphPass, is_constant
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
