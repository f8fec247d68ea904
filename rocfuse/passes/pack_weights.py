"""Moves ops on weights from the GPU, in every run, to the host, once."""

from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.definition import Kind
from rocfuse.dialects.graph import RESHAPES, OpNode, is_weight
from rocfuse.dialects.ops.contractions import (
    CHANNELS_INNERMOST,
    CONV_BACKWARD,
    CONVS,
    has_channel_vectors,
    is_image,
    turned_input,
)
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.replay import packable

_GRADIENT_INPUTS = {"hip.conv_transpose": 0, CONV_BACKWARD: 1}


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
        _copy_gradients(graph)


def _copy_gradients(graph: RewriteGraph) -> None:
    """Give convolutions their own copy of a gradient that is computed from channels-first inputs.

    Otherwise the kernels that compute it would turn channels-last, and read across those inputs.
    """
    channels_first, copies = set[ir.Value](), dict[ir.Value, ir.Value]()

    def is_channels_first(value: ir.Value) -> bool:
        is_input = isinstance(value, ir.BlockArgument)
        return value in channels_first or (is_input and is_image(mlir.type_of(value)))

    for node in list(graph.nodes()):
        if (op := node.op) is None:
            continue
        number = _GRADIENT_INPUTS.get(op.name)
        if op.kind in (Kind.POINTWISE, Kind.WINDOW):
            if any(map(is_channels_first, op.data_inputs())):
                channels_first.update(node.results)
        elif number is not None and op[CHANNELS_INNERMOST]:
            if (given := op.inputs[number]) in copies:
                node.operation.operands[1 + number] = copies[given]
                node.forget_view()
            elif is_channels_first(given):
                copies[given] = _copy_input(graph, node, number)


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


def _copy_input(graph: RewriteGraph, conv: OpNode, number: int) -> ir.Value:
    """Make a copy that `--assign-layouts` can transpose."""
    given = conv.operation.operands[1 + number]
    with graph.before(conv):
        same = tuple(range(given.type.rank))
        copy = conv.operation.operands[1 + number] = graph.build.op(
            "hip.transpose", given, perm=same
        )
    conv.forget_view()
    return copy
