"""`--fuse`: every op that can be compiled goes into a kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar

from rocfuse import mlir
from rocfuse.errors import Error
from rocfuse.mlir import ir
from rocfuse.passes.base import DEFAULT_ARCH, Pass
from rocfuse.passes.fusion.by_cost.planner import plan_by_cost
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.completion import complete, plan_nothing
from rocfuse.passes.fusion.conventions import NativeConvention
from rocfuse.passes.fusion.graph import DEFAULT_FUNCTIONS, Graph, Node, collector_paused, graphs_in
from rocfuse.passes.fusion.kernel import Kernel
from rocfuse.passes.fusion.outline import outline
from rocfuse.passes.fusion.plan import Plan, Reason
from rocfuse.targets.products import Product, typical_product

PLANNERS: Mapping[str, Callable[[Graph, Product], Plan]] = MappingProxyType(
    {
        "graph": plan_by_cost,
        "chains": lambda graph, _: plan_chains(graph),
        "none": lambda graph, _: plan_nothing(graph),
    }
)


@dataclass(frozen=True)
class SourceOp:
    name: str
    place: str | None
    """`file:line:col` or a node's name, if known."""


@dataclass(frozen=True)
class UnfusedEdge:
    producer: SourceOp
    consumer: SourceOp
    reason: Reason


@dataclass(frozen=True)
class Decisions:
    kernels: dict[str, list[SourceOp]] = field(default_factory=dict)
    """In launch order. A copy has no ops."""
    unfused: list[UnfusedEdge] = field(default_factory=list)


@dataclass(frozen=True)
class Fuse(Pass):
    """Fuse a whole graph into kernels behind rocfuse.dispatch."""

    name: ClassVar[str] = "fuse"

    arch: str = DEFAULT_ARCH
    planner: str = "graph"
    functions: tuple[str, ...] = DEFAULT_FUNCTIONS

    def rewrite(self, module: ir.Operation) -> None:
        self._apply(module)

    def run_and_explain(self, module: ir.Module | ir.Operation) -> Decisions:
        """Do what `run` does, and say what was decided."""
        decisions = Decisions()
        operation = module.operation
        with operation.context, operation.location:
            for plan, kernels in self._apply(operation):
                for name, kernel in kernels.items():
                    decisions.kernels[name] = [_source(node) for node in kernel.members]
                decisions.unfused.extend(
                    UnfusedEdge(_source(producer), _source(consumer), reason)
                    for (producer, consumer), reason in plan.unfused.items()
                )
        return decisions

    @collector_paused()
    def _apply(self, module: ir.Operation) -> list[tuple[Plan, dict[str, Kernel]]]:
        if self.planner not in PLANNERS:
            raise Error(f"unknown fusion planner '{self.planner}'; known: {', '.join(PLANNERS)}")
        convention = NativeConvention(module, self.arch)
        applied = []
        for graph in graphs_in(module, self.functions):
            plan = complete(graph, PLANNERS[self.planner](graph, typical_product(self.arch)))
            applied.append((plan, outline(graph, plan, convention)))
        return applied


def _source(node: Node) -> SourceOp:
    return SourceOp(node.name, mlir.place(node.location))
