"""Moves f32 computation to f16 or bf16, by retyping ops in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.definition import Op
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.ops.pointwise import MUST_FIT
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import GraphPass, RewriteGraph
from rocfuse.passes.rewrites.precision import f32_inputs, f32_results, narrowable
from rocfuse.passes.rewrites.replay import packable
from rocfuse.passes.rewrites.weight_ranges import checks, has_scaled_filters, with_unit_filters
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType


@dataclass(frozen=True)
class Narrow(GraphPass):
    """Compute in f16 or bf16 instead of f32; inputs and outputs keep their types."""

    name: ClassVar[str] = "narrow"

    dtype: str = "f16"

    def __post_init__(self) -> None:
        if self.dtype not in ("f16", "bf16"):
            raise Error(f"dtype must be 'f16' or 'bf16', not {self.dtype!r}")

    def rewrite_graph(self, graph: RewriteGraph) -> None:
        dtype = DType(self.dtype)
        chosen = narrowable(graph, dtype)
        weights = {node.results[0] for node in packable(graph.nodes())}
        retyper = _Retyper(graph, dtype, chosen, checks(chosen.values(), weights))
        for node, op in chosen.items():
            if dtype is DType.F16 and has_scaled_filters(op, weights):
                op = with_unit_filters(graph, node, op)
            retyper.retype(node, op)
        graph.remove_dead_code()


class _Retyper:
    def __init__(
        self,
        graph: RewriteGraph,
        dtype: DType,
        chosen: Mapping[OpNode, Op],
        checks: Mapping[ir.Value, str],
    ) -> None:
        self.graph = graph
        self.dtype = dtype
        self.chosen = chosen
        self.checks = checks
        self.narrowed: dict[ir.Value, ir.Value] = {}
        self.types: dict[tuple[int, ...], ir.Type] = {}

    def retype(self, node: OpNode, op: Op) -> None:
        operands, has_context = node.operation.operands, op.definition.has_context
        present = [n for n in range(len(op.inputs)) if op.has(n)]
        results = node.results
        with self.graph.before(node):
            for n in f32_inputs(op):
                operands[has_context + present.index(n)] = self._narrow(op.inputs[n], op.types[n])
            for n in f32_results(op):
                tensor = op.result_types[n]
                results[n].set_type(self._type(tensor))
                if has_context:
                    place = len(operands) - len(results) + n
                    operands[place] = constants.empty(self._type(tensor))
                self.narrowed[results[n]] = results[n]
                self._widen_for_others(node, results[n])

    def _narrow(self, value: ir.Value, tensor: TensorType) -> ir.Value:
        if value not in self.narrowed:
            producer = self.graph.node(value)
            if producer is not None and producer.is_empty:
                return constants.empty(self._type(tensor))
            self.narrowed[value] = cast = self.graph.build.cast(value, self.dtype)
            if value in self.checks:
                cast.owner.attributes[MUST_FIT] = ir.StringAttr.get(self.checks[value])
        return self.narrowed[value]

    def _widen_for_others(self, node: OpNode, result: ir.Value) -> None:
        """Give the users that stay as they are an f32 value again."""
        uses = zip(self.graph.users(result), [use.operand_number for use in result.uses])
        if others := [(user, place) for user, place in uses if user not in self.chosen]:
            with ir.InsertionPoint.after(node.operation):
                wide = self.graph.build.cast(result, DType.F32)
            for user, place in others:
                user.operation.operands[place] = wide

    def _type(self, tensor: TensorType) -> ir.Type:
        if tensor.shape not in self.types:
            self.types[tensor.shape] = mlir.tensor_type(TensorType(tensor.shape, self.dtype))
        return self.types[tensor.shape]
