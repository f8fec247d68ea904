"""A function's body as a graph that can be changed, and the base of the passes that rewrite one."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import dispatch, table
from rocfuse.dialects.builder import Builder, context_of
from rocfuse.dialects.conditions import conditions_of
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import OpGraph, OpNode
from rocfuse.dialects.ops.rules import broadcast
from rocfuse.mlir import ir
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import TensorType


class RewriteGraph(OpGraph):
    def __init__(self, block: ir.Block, context: ir.Value) -> None:
        super().__init__(block)
        self.build = Builder(context)
        self.conditions = conditions_of(block.owner.operation)

    @contextmanager
    def before(self, node: OpNode) -> Iterator[None]:
        """Build in front of `node`, at its location."""
        with ir.InsertionPoint(node.operation), node.operation.location:
            yield

    def rebuilt(self, op: Op, inputs: Sequence[ir.Value | None], **changes: Any) -> ir.Value:
        """A `hip` op like `op`, on other inputs."""
        value = self.build.op(op.name, *inputs, **{**op.attributes, **changes})
        if op.perf_config is not None:
            value.owner.attributes[dispatch.PERF_CONFIG] = op.perf_config
        return value

    def broadcast_like(self, op: Op, inputs: Sequence[ir.Value]) -> ir.Value:
        """A pointwise op like `op`, on inputs of other shapes."""
        shape = broadcast([mlir.type_of(x).shape for x in inputs])
        return self.rebuilt(op, inputs, result=TensorType(shape, op.result.dtype))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """A view that still held `old` would point at freed memory once that is erased."""
        for user in self.users(old):
            user.forget_view()
        old.replace_all_uses_with(new)

    def erase(self, node: OpNode) -> None:
        # A later value may be given the same address.
        for result in node.results:
            del self._nodes[result]
        node.operation.erase()

    def remove_dead_code(self) -> list[OpNode]:
        """Erase what nothing uses, and return the ops that are left, in order."""
        alive = []
        for node in reversed(self.nodes()):
            if node.is_dead:
                self.erase(node)
            else:
                alive.append(node)
        return alive[::-1]


@dataclass(frozen=True)
class GraphsPass(Pass):
    """A pass that rewrites some functions, with their branches and loop bodies."""

    functions: tuple[str, ...] = field(default=(), kw_only=True)

    def rewrite(self, module: ir.Operation) -> leftovers.Leftovers:
        left: list[Error] = []
        graphs = []
        for function in dispatch.chosen_functions(module, self.functions):
            block = mlir.body_of(function)
            if (context := context_of(block)) is not None:
                graphs.append(RewriteGraph(block, context))
            else:
                why = f"comes before any {table.CONTEXT_TYPE}"
                left += (leftovers.refusal(op, why) for op in leftovers.computing_ops(function))
        if graphs:
            self.rewrite_graphs(graphs)
        return left

    @abstractmethod
    def rewrite_graphs(self, graphs: Sequence[RewriteGraph]) -> None: ...


@dataclass(frozen=True)
class GraphPass(GraphsPass):
    """A pass that rewrites each function by itself."""

    def rewrite_graphs(self, graphs: Sequence[RewriteGraph]) -> None:
        for graph in graphs:
            self.rewrite_graph(graph)

    @abstractmethod
    def rewrite_graph(self, graph: RewriteGraph) -> None: ...
