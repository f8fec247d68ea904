"""Moves f32 computation to f16 or bf16, by retyping ops in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.datatypes import DType, TensorType
from rocfuse.dialects.definition import Op
from rocfuse.errors import Error
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import EMPTY, Graph, GraphPass
from rocfuse.passes.rewrites.precision import f32_inputs, narrowable


@dataclass(frozen=True)
class Narrow(GraphPass):
    """Compute in f16 or bf16 instead of f32; inputs and outputs keep their types."""

    name: ClassVar[str] = "narrow"

    dtype: str = "f16"

    def __post_init__(self) -> None:
        if self.dtype not in ("f16", "bf16"):
            raise Error(f"dtype must be 'f16' or 'bf16', not {self.dtype!r}")

    def rewrite_graph(self, graph: Graph) -> None:
        dtype = DType(self.dtype)
        chosen = narrowable(graph, dtype)
        retyper = _Retyper(graph, dtype, chosen)
        for operation, op in chosen.items():
            retyper.retype(operation, op)
        # The views in `graph` now show the old types.
        Graph(graph.block, graph.build.context).remove_dead_code()


class _Retyper:
    def __init__(self, graph: Graph, dtype: DType, chosen: Mapping[ir.Operation, Op]) -> None:
        self.graph = graph
        self.dtype = dtype
        self.chosen = chosen
        self.narrowed: dict[ir.Value, ir.Value] = {}
        self.types: dict[tuple[int, ...], ir.Type] = {}

    def retype(self, operation: ir.Operation, op: Op) -> None:
        operands, has_context = operation.operands, op.definition.has_context
        present = [n for n in range(len(op.inputs)) if op.has(n)]
        results = list(operation.results)
        with ir.InsertionPoint(operation), operation.location:
            for n in f32_inputs(op):
                operands[has_context + present.index(n)] = self._narrow(op.inputs[n], op.types[n])
            # A layer norm's statistics stay in f32.
            for n, tensor in enumerate(op.result_types[: 1 if op.name == "hip.layer_norm" else 2]):
                if tensor.dtype is not DType.F32:
                    continue
                results[n].set_type(self._type(tensor))
                if has_context:
                    place = len(operands) - len(results) + n
                    operands[place] = mlir.create(EMPTY, (), self._type(tensor))
                self.narrowed[results[n]] = results[n]
                self._widen_for_others(operation, results[n])

    def _narrow(self, value: ir.Value, tensor: TensorType) -> ir.Value:
        if value not in self.narrowed:
            producer = mlir.defining_op(value)
            if producer is not None and producer.name == EMPTY:
                return mlir.create(EMPTY, (), self._type(tensor))
            self.narrowed[value] = self.graph.build.cast(value, self.dtype)
        return self.narrowed[value]

    def _widen_for_others(self, operation: ir.Operation, result: ir.Value) -> None:
        """Give the users that stay as they are an f32 value again."""
        uses = [(use.owner.operation, use.operand_number) for use in result.uses]
        if others := [(user, place) for user, place in uses if user not in self.chosen]:
            with ir.InsertionPoint.after(operation):
                wide = self.graph.build.cast(result, DType.F32)
            for user, place in others:
                user.operands[place] = wide

    def _type(self, tensor: TensorType) -> ir.Type:
        if tensor.shape not in self.types:
            self.types[tensor.shape] = mlir.tensor_type(TensorType(tensor.shape, self.dtype))
        return self.types[tensor.shape]
