"""Moves f32 computation to f16 or bf16, by retyping ops in place.

A weight that does not fit the new type spoils products that do. So it is rescaled where its op has
a scale that can make up for that, and is otherwise checked as it is loaded.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rocfuse import mlir
from rocfuse.dialects import constants
from rocfuse.dialects.definition import Kind, Op, Trait
from rocfuse.dialects.graph import OpNode
from rocfuse.dialects.ops import packed
from rocfuse.dialects.ops.pointwise import MUST_FIT
from rocfuse.mlir import ir
from rocfuse.passes.rewrites.graph import GraphsPass, RewriteGraph
from rocfuse.passes.rewrites.joined import JoinedGraph
from rocfuse.passes.rewrites.precision import f32_inputs, f32_results, narrowable
from rocfuse.passes.rewrites.replay import packable
from rocfuse.support.errors import Error
from rocfuse.types.datatypes import DType, TensorType

_LIMITS = {"hip.max": 2.0**-100, "hip.min": 2.0**100}
"""These bound the divisor of a filter, which may be all zeros or hold an infinity."""


@dataclass(frozen=True)
class Narrow(GraphsPass):
    """Compute in f16 or bf16 instead of f32; inputs and outputs keep their types."""

    name = "narrow"

    dtype: str = "f16"

    def __post_init__(self) -> None:
        if self.dtype not in ("f16", "bf16"):
            raise Error(f"dtype must be 'f16' or 'bf16', not {self.dtype!r}")

    def rewrite_graphs(self, graphs: Sequence[RewriteGraph]) -> None:
        chosen = narrowable(JoinedGraph(graphs), DType(self.dtype))
        for graph in graphs:
            self._narrow(graph, {node: chosen[node] for node in graph.nodes() if node in chosen})

    def _narrow(self, graph: RewriteGraph, chosen: Mapping[OpNode, Op]) -> None:
        dtype = DType(self.dtype)
        weights = {node.results[0] for node in packable(graph.nodes())}
        retyper = _Retyper(graph, dtype, chosen, _checks(graph, chosen.values(), weights))
        for node, op in chosen.items():
            if dtype is DType.F16 and _has_scaled_filters(op, weights):
                op = _with_unit_filters(graph, node, op)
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
            concat = self.graph.producer(value, "tensor.concat")
            if concat and all(self.checks.get(x) == "range" for x in concat.inputs):
                parts = list(map(self._narrow, concat.inputs, concat.types))
                self.narrowed[value] = self.graph.build.concat(parts, concat["dim"])
                return self.narrowed[value]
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


def _has_scaled_filters(op: Op, weights: Container[ir.Value]) -> bool:
    """Whether it is a convolution whose filters and scale are both made as weights are loaded."""
    if op.name != "hip.conv" or not op.has(3) or op.types[1].size == 0:
        return False
    return op.inputs[1] in weights and op.inputs[3] in weights


def _with_unit_filters(graph: RewriteGraph, node: OpNode, op: Op) -> Op:
    """Divides each filter by its largest element, and multiplies its scale by that."""
    build, (x, filters, bias, scale), shape = graph.build, op.inputs, op.types[1].shape
    with graph.before(node):
        sizes = build.op("hip.max", filters, build.op("hip.neg", filters))
        largest = build.op("hip.reduce_max", sizes, build.integers(range(1, len(shape))))
        for name, limit in _LIMITS.items():
            largest = build.op(name, largest, build.scalar(limit, DType.F32))
        filters = build.op("hip.div", filters, largest)
        scale = build.op("hip.mul", scale, build.reshape(largest, shape[:1]))
    node.operation.operands[2], node.operation.operands[4] = filters, scale
    return replace(op, inputs=[x, filters, bias, scale])


def _checks(
    graph: RewriteGraph, ops: Iterable[Op], weights: Container[ir.Value]
) -> dict[ir.Value, str]:
    """Give the `rocfuse.must_fit` for the cast of each weight that `ops` multiply by.

    One tiny factor gives a tiny result, but a sum of many such products need not be tiny.
    """
    found: dict[ir.Value, str] = {}
    for op in ops:
        for x in (x for x in op.data_inputs() if x in weights):
            if (
                op.kind is Kind.CONTRACTION
                and x in op.inputs[: 3 if op.name == packed.MATMUL else 2]
            ):
                found |= dict.fromkeys(_separate_weights(graph, op, x), "range")
            elif op.kind in (Kind.CONTRACTION, Kind.RECURRENCE) or Trait.MULTIPLYING in op.traits:
                found.setdefault(x, "overflow")
    return found


def _separate_weights(graph: RewriteGraph, op: Op, x: ir.Value) -> list[ir.Value]:
    """Merged siblings give separate results, so one's weights must not vouch for another's."""
    concat = graph.producer(x, "tensor.concat")
    if concat is None or x == op.inputs[0] or op.name == "hip.conv_transpose":
        return [x]
    outputs = concat.result.rank - 1 if op.attributes.get("transB") == 0 else 0
    return concat.data_inputs() if concat["dim"] == outputs else [x]
