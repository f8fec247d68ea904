"""Moves ops on weights from the GPU, in every run, to the host, once."""

from dataclasses import dataclass

from rocfuse.dialects import dispatch
from rocfuse.dialects.graph import RESHAPES, OpNode, is_weight
from rocfuse.dialects.ops.contractions import (
    CHANNELS_INNERMOST,
    CONVS,
    has_channel_vectors,
    turned_input,
)
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.replay import packable


@dataclass(frozen=True)
class PackWeights(GraphPass):
    """Mark the ops on constants that the host evaluates when weights are loaded."""

    name = "pack-weights"

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        for node in packable(graph.nodes()):
            if not node.is_constant:
                node.operation.attributes[dispatch.PACKED] = ir.UnitAttr.get()
        for node in graph.nodes():
            if node.op is None:
                continue
            number = turned_input(node.op)
            filters = graph.node(node.op.inputs[1]) if node.name in CONVS else None
            if number is not None and _needs_a_copy(graph, node.op.inputs[number]):
                _copy_input(graph, node, number)
            elif filters is not None and _arrives_channels_last(filters):
                _sum_along_channels(node)


def _arrives_channels_last(filters: OpNode) -> bool:
    """Whether they are transposed in every run, from a layout such as OHWI or HWIO."""
    if filters.op is None or filters.name != "hip.transpose" or is_weight(filters.results[0]):
        return False
    _, channels, *window = filters.op["perm"]
    return all(axis < channels for axis in window)


def _sum_along_channels(conv: OpNode) -> None:
    """A channels-last model's conv would otherwise gather its operands element by element."""
    assert conv.op is not None
    if has_channel_vectors(conv.op.types[1].shape[1], conv.op["group"]):
        conv.operation.attributes[CHANNELS_INNERMOST] = ir.BoolAttr.get(True)
        conv.forget_view()


def _needs_a_copy(graph: RewriteGraph, value: ir.Value) -> bool:
    """Whether no kernel would store it, as it is a graph input or only renames a buffer."""
    node = graph.node(value)
    return node is None or (node.name in RESHAPES and not is_weight(value))


def _copy_input(graph: RewriteGraph, conv: OpNode, number: int) -> None:
    """Make a copy that `--assign-layouts` can transpose."""
    given = conv.operation.operands[1 + number]
    with graph.before(conv):
        same = tuple(range(given.type.rank))
        conv.operation.operands[1 + number] = graph.build.op("hip.transpose", given, perm=same)
    conv.forget_view()
