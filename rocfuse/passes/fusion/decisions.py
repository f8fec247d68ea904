"""Names for a graph's ops that hold from one compile to the next, and what became of each op."""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rocfuse import mlir
from rocfuse.dialects import control, dispatch, table
from rocfuse.dialects.definition import Op
from rocfuse.explain.records import Edge, Operand, Origin, SourceGraph, SourceGroup, SourceOp
from rocfuse.mlir import ir
from rocfuse.passes.fusion.graph import FusionNode, FusionValue, Graph
from rocfuse.passes.fusion.kernel import FusedKernel
from rocfuse.passes.fusion.plan import Plan, Reason
from rocfuse.passes.fusion.whole_graph import whole_graph
from rocfuse.support.version import source_digest
from rocfuse.types.datatypes import TensorType


class Catalogue:
    """It names a graph's ops, and must be made before a plan is applied and erases them."""

    def __init__(self, graph: Graph, source: str | None = None) -> None:
        """`source` is the `source_fingerprint` of the model, if it has been rewritten since."""
        self.graph, self.source, self.compiler = graph, source, source_digest()[:16]
        arguments = mlir.body_of(graph.function).arguments
        tensors = (x for x in arguments if str(x.type) != table.CONTEXT_TYPE)
        self._inputs = {handle: number for number, handle in enumerate(tensors)}
        self._spellings: dict[ir.Type, str] = {}
        self.ops: dict[FusionNode, SourceOp] = {}
        self.name = dispatch.symbol(graph.function)
        self.prefix = (
            re.sub(r"\W", "_", self.name) + "/" if dispatch.is_body(graph.function) else ""
        )
        """The ids of a branch or a loop body start with this."""
        counts: Counter[str] = Counter()
        for node in graph.nodes[:-1]:
            if not node.is_source:
                stem = re.sub(r"\W", "_", node.name.rpartition(".")[2])
                self.ops[node] = self._describe(node, f"{self.prefix}{stem}.{counts[stem]}")
                counts[stem] += 1
        self._outputs = self._operands(graph.terminator.operands)
        self.fingerprint = self._fingerprint()

    def id(self, node: FusionNode) -> str:
        return self.ops[node].id

    def planned(self, kernels: Sequence[FusedKernel]) -> SourceGraph:
        homes = Counter(member for kernel in kernels for member in kernel.members)
        groups = []
        for kernel in kernels:
            stored = kernel_stores(kernel)
            private = (m for m in kernel.members if m.is_reshape or homes[m] > 1)
            private_ids = tuple(self.id(member) for member in private if member not in stored)
            if kernel.members:
                groups.append(SourceGroup(tuple(map(self.id, kernel.members)), private_ids))
        ops, origins = tuple(self.ops.values()), (self.compiler, self.source)
        return SourceGraph(self.fingerprint, ops, self._outputs, tuple(groups), *origins)

    def _describe(self, node: FusionNode, id: str) -> SourceOp:
        if node.op:
            kind, inputs = "reshape" if node.is_reshape else node.op.kind.value, node.inputs
        else:
            kind, inputs = "opaque", [*node.operands, *node.captures]
        type = ", ".join(map(self._type, node.outputs))
        return SourceOp(
            id,
            node.name,
            kind,
            mlir.place(node.location, mlir.portable),
            type,
            self._operands(inputs),
        )

    def _operands(self, values: Sequence[FusionValue]) -> tuple[Operand, ...]:
        tensors = (value for value in values if self._type(value) != table.CONTEXT_TYPE)
        return tuple(Operand(self._source(value), self._type(value)) for value in tensors)

    def _source(self, value: FusionValue) -> str | None:
        if value.producer is None:
            return f"input:{self._inputs.setdefault(value.handle, len(self._inputs))}"
        return self.id(value.producer) if value.producer in self.ops else None

    def _type(self, value: FusionValue) -> str:
        type = value.handle.type
        if type not in self._spellings:
            described = mlir.describe(type)
            self._spellings[type] = _short(described) if described else str(type)
        return self._spellings[type]

    def _fingerprint(self) -> str:
        """Hash what the ops compute. No plan depends on locations or weights, so they are out."""
        digest = hashlib.sha256(repr(self._outputs).encode())
        for node, op in self.ops.items():
            details = _as_planned(node.op, op.inputs) if node.op else (op.inputs, None)
            digest.update(repr((op.name, op.type, *details)).encode())
        return digest.hexdigest()[:32]


def source_fingerprint(functions: Sequence[ir.Operation], dtype: str | None) -> str:
    """Hash a model's ops and types as imported, so that no change to a rewrite alters the hash."""
    spelled, blocks = functools.cache(str), list(map(mlir.body_of, functions))
    listed = (op for block in blocks for op in mlir.ops_in(block))
    ops = [(op.name, *(spelled(x.type) for x in op.results)) for op in listed]
    inputs = [spelled(argument.type) for argument in blocks[0].arguments]
    return hashlib.sha256(repr((dtype, inputs, ops)).encode()).hexdigest()[:32]


def _as_planned(op: Op, inputs: tuple[Operand, ...]) -> tuple[tuple[Operand, ...], list[Any]]:
    """The op's inputs and attributes, except those that no plan depends on and older plans lack."""
    if planned := op.definition.planned_types:
        inputs = tuple(replace(x, type=_short(t)) for x, t in zip(inputs, planned(op)))
    declared, attributes = op.definition.attributes, op.identifying_attributes.items()
    return inputs, sorted((name, x) for name, x in attributes if not declared[name].is_extension)


def _short(tensor: TensorType) -> str:
    return str(tensor).removeprefix("tensor<").removesuffix(">")


def kernel_stores(kernel: FusedKernel) -> dict[FusionNode, None]:
    """The members whose results a kernel writes, as an ordered set."""
    producers = {output.producer for output in kernel.outputs}
    return dict.fromkeys(member for member in kernel.members if member in producers)


@dataclass(frozen=True)
class UnfusedEdge:
    producer: SourceOp
    consumer: SourceOp
    reason: Reason

    def record(self) -> Edge:
        return Edge(self.producer.id, self.consumer.id, self.reason.name.lower(), self.reason.value)


@dataclass(frozen=True)
class Decisions:
    kernels: dict[str, list[SourceOp]] = field(default_factory=dict)
    """The ops of each kernel, in launch order. A copy has none."""
    unfused: list[UnfusedEdge] = field(default_factory=list)
    graphs: list[SourceGraph] = field(default_factory=list)
    """There is one graph for each block that was fused."""
    origins: dict[ir.Value, Origin] = field(default_factory=dict)
    """The key is a dispatch's first result, which survives when equal kernels are merged."""
    _by_function: dict[str, SourceGraph] = field(default_factory=dict)
    _calls: dict[str, list[tuple[str, int]]] = field(default_factory=dict)

    def whole_graph(self) -> SourceGraph:
        """The graph of the one function that was fused, with its branches and loop bodies."""
        return whole_graph(self._by_function, self._calls)

    def add(self, catalogue: Catalogue, plan: Plan, kernels: Mapping[str, FusedKernel]) -> None:
        """Record a graph that has been outlined into `kernels`."""
        ops, unfused = catalogue.ops, plan.unfused
        self.graphs.append(catalogue.planned(list(kernels.values())))
        self._by_function[catalogue.name] = self.graphs[-1]
        self.kernels.update((name, [ops[m] for m in k.members]) for name, k in kernels.items())
        self.unfused.extend(
            UnfusedEdge(ops[edge[0]], ops[edge[1]], unfused[edge])
            for edge in catalogue.graph.edges()
            if edge in unfused
        )
        for node, given in ops.items():
            if node.name in control.PREFIXES:
                calls = control.calls_of(node.operation)
                self._calls[given.id] = [(call.body, len(call.operands)) for call in calls]
            if not node.is_pure and node.outputs and dispatch.is_dispatch(node.operation):
                self.origins[node.results[0]] = Origin((given.id,), (given.id,))
        for op in mlir.ops_in(catalogue.graph.terminator.operation.block):
            if dispatch.is_dispatch(op) and (kernel := kernels.get(dispatch.callee(op))):
                self.origins[op.results[0]] = Origin(
                    tuple(map(catalogue.id, kernel.members)),
                    tuple(map(catalogue.id, kernel_stores(kernel))),
                )
