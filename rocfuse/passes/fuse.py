"""`--fuse`: every op that can be compiled goes into a kernel."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.explain import plan_format
from rocfuse.frontends import hip_attention
from rocfuse.mlir import ir
from rocfuse.passes.convert_tosa import ConvertTosa
from rocfuse.passes.expand_attention import ExpandAttention
from rocfuse.passes.fusion.by_cost.planner import plan_by_cost
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.completion import complete, plan_nothing
from rocfuse.passes.fusion.conventions import NativeConvention
from rocfuse.passes.fusion.decisions import Catalogue, Decisions, Reasons
from rocfuse.passes.fusion.graph import Graph, collector_paused, graphs_in
from rocfuse.passes.fusion.outline import outline
from rocfuse.passes.fusion.plan import Plan
from rocfuse.passes.fusion.wide_concats import without_wide_concats
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import DEFAULT_ARCH, Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.name_extents import NameExtents
from rocfuse.support.errors import Error
from rocfuse.targets.products import Gpu, typical_gpu

PLANNERS: Mapping[str, Callable[[Graph, Gpu], Plan]] = MappingProxyType(
    {
        "graph": plan_by_cost,
        "chains": lambda graph, _: plan_chains(graph),
        "none": lambda graph, _: plan_nothing(graph),
    }
)


@dataclass(frozen=True)
class Fuse(Pass):
    """Fuse a whole graph into kernels behind rocfuse.dispatch."""

    name: ClassVar[str] = "fuse"

    arch: str = DEFAULT_ARCH
    planner: str = "graph"
    functions: tuple[str, ...] = ()
    plan: Path | None = None
    """A plan file, whose groups take the place of the planner's."""
    save_plan: Path | None = None
    merge_siblings: bool = True
    """Whether the graph planner first runs `--merge-siblings`."""

    def rewrite(self, module: ir.Operation) -> Leftovers:
        unconverted = self._apply(module, Decisions() if self.plan or self.save_plan else None)
        ops = (
            op
            for function in dispatch.chosen_functions(module, self.functions)
            for op in leftovers.computing_ops(function)
            if not op.name.startswith("tosa.") and op.name not in hip_attention.ROWS
        )
        return [*unconverted, *(leftovers.refusal(op, "is in no kernel") for op in ops)]

    def run_and_explain(
        self, module: ir.Module | ir.Operation, source: str | None = None
    ) -> Decisions:
        """Do what `run` does, and say what was decided. `source` is the model's fingerprint."""
        decisions = Decisions()
        operation = module.operation
        with operation.context, operation.location:
            self._apply(operation, decisions, source)
        return decisions

    @collector_paused()
    def _apply(
        self, module: ir.Operation, decisions: Decisions | None, source: str | None = None
    ) -> Leftovers:
        """Returns the TOSA and attention ops that could not be written in ops of the table."""
        if self.planner not in PLANNERS:
            raise Error(f"unknown fusion planner '{self.planner}'; known: {', '.join(PLANNERS)}")
        convention = NativeConvention(module, self.arch)
        names = tuple(map(dispatch.symbol, dispatch.chosen_functions(module, self.functions)))
        tosa = ConvertTosa(functions=self.functions).rewrite(module)
        NameExtents(functions=self.functions).rewrite(module)
        attention = ExpandAttention(functions=self.functions).rewrite(module)
        if self.merge_siblings and self.planner == "graph":
            MergeSiblings(functions=self.functions).rewrite(module)
        graphs: Iterable[Graph] = map(without_wide_concats, graphs_in(module, names))
        if path := self.plan or self.save_plan:
            graphs = list(graphs)
            if len(graphs) != 1:
                raise Error(
                    f"a plan is for one block, but {len(graphs)} are to be fused", str(path)
                )
        for graph in graphs:
            plan = complete(graph, PLANNERS[self.planner](graph, typical_gpu(self.arch)))
            if decisions is None:
                outline(graph, plan, convention)
                continue
            catalogue = Catalogue(graph, source)
            unfused: Reasons = plan.unfused
            if self.plan:
                # Checking a plan takes the lowering, which is slow to import.
                from rocfuse.passes.fusion.plan_file import replay

                plan, unfused = replay(Path(self.plan), catalogue, plan, convention)
            decisions.add(catalogue, outline(graph, plan, convention), unfused)
            if self.save_plan:
                plan_format.write(Path(self.save_plan), decisions.graphs[0])
        return [*tosa, *attention]
