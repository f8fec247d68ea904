"""Writes hip-ep's compound ops in terms of the op table."""

from abc import abstractmethod
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.definition import Unsupported
from rocfuse.dialects.dispatch import PERF_CONFIG
from rocfuse.dialects.graph import RESHAPES, OpNode
from rocfuse.dialects.ops.attention import NAME
from rocfuse.frontends.hip import attention_ops, expansions, onnx_ops, packed_ops, quantized_ops
from rocfuse.frontends.vocabulary.emission import emit
from rocfuse.frontends.vocabulary.operations import pad, reshape
from rocfuse.frontends.vocabulary.tensors import Tensor
from rocfuse.mlir import ir
from rocfuse.passes.infra.leftovers import Leftovers, computing_in
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType


@dataclass(frozen=True)
class _Expand(GraphPass):
    @abstractmethod
    def ops(self) -> Container[str]: ...

    def rewrite(self, module: ir.Operation) -> Leftovers:
        super().rewrite(module)
        left: list[Error] = []
        for op in computing_in(module, self.functions):
            if op.name in self.ops():
                try:
                    expansions.expansion(op)
                except Unsupported as error:
                    left.append(error)
        return left

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        for node in graph.nodes():
            if node.name in self.ops():
                # As with any op that cannot be compiled, the refusal waits until it is needed.
                with suppress(Unsupported):
                    replace_by_expansion(graph, node, expansions.expansion(node.operation))


@dataclass(frozen=True)
class ExpandAttention(_Expand):
    """Write hip.multi_head_attention, hip.gqa and hip.rope in terms of the op table."""

    name = "expand-attention"

    def ops(self) -> Container[str]:
        return attention_ops.ROWS


@dataclass(frozen=True)
class ExpandQuantized(_Expand):
    """Write hip.quantize_linear, hip.qgemm and their relatives in ordinary arithmetic."""

    name = "expand-quantized"

    def ops(self) -> Container[str]:
        return {*quantized_ops.ROWS, *packed_ops.ROWS}


@dataclass(frozen=True)
class ExpandOnnx(_Expand):
    """Write hip.resize, hip.top_k, the scatters and the like as their ONNX ops are written."""

    name = "expand-onnx"

    def ops(self) -> Container[str]:
        return onnx_ops.ROWS


def replace_by_expansion(
    graph: RewriteGraph, node: OpNode, expansion: expansions.Expansion
) -> None:
    used = {old: new for old, new in zip(node.results, expansion.results) if graph.users(old)}
    with graph.before(node):
        arguments = {x: _whole(graph, value) for x, value in expansion.arguments.items()}
        values = emit(graph.build, arguments, list(used.values()))
    if PERF_CONFIG in node.operation.attributes and node.results[0] in used:
        _keep_config(graph, node, values[0])
    for old, new in zip(used, values):
        graph.replace(old, new)
    sources = dict.fromkeys(graph.sources(node.operation.operands))
    graph.erase(node)
    for source in sources:
        if source.is_dead:
            graph.erase(source)


def _whole(graph: RewriteGraph, value: ir.Value) -> ir.Value:
    """Give a constant that has half of its bytes its true type, and pad that to the one it had."""
    if not constants.is_half_stored(value):
        return value
    tensor, attributes = mlir.type_of(value), value.owner.attributes
    stored = Tensor(TensorType((attributes["size"].value,), tensor.dtype))
    settings = {name: attributes[name] for name in attributes}
    half = mlir.create("hip.constant", (), mlir.tensor_type(stored.type), **settings)
    padded = reshape(pad(stored, 0, 0, tensor.size - stored.size), tensor.shape)
    return emit(graph.build, {stored: half}, [padded])[0]


def _keep_config(graph: RewriteGraph, node: OpNode, y: ir.Value) -> None:
    """`y` is the attention, under the views that join its heads."""
    while view := graph.producer(y, "hip.transpose", *RESHAPES):
        y = view.inputs[0]
    if graph.producer(y, NAME):
        y.owner.attributes[PERF_CONFIG] = node.operation.attributes[PERF_CONFIG]
