"""`--fuse`: every op that can be compiled goes into a kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.builder import Builder
from rocfuse.explain import plan_format
from rocfuse.frontends.hip import expansions
from rocfuse.mlir import ir
from rocfuse.passes.convert_tosa import ConvertTosa
from rocfuse.passes.expand import ExpandAttention, ExpandOnnx, ExpandQuantized
from rocfuse.passes.fusion.by_cost.planner import plan_by_cost
from rocfuse.passes.fusion.by_cost.state import MOST_BUFFERS
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.conventions import NativeConvention
from rocfuse.passes.fusion.decisions import Catalogue, Decisions
from rocfuse.passes.fusion.graph import FusionNode, Graph, collector_paused, graphs_in
from rocfuse.passes.fusion.outline import outline
from rocfuse.passes.fusion.plan import Plan, complete, plan_nothing
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import DEFAULT_ARCH, Pass
from rocfuse.passes.infra.leftovers import Leftovers
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.name_extents import NameExtents
from rocfuse.support.errors import Error
from rocfuse.targets.products import Gpu, typical_gpu

_MOST_PARTS = MOST_BUFFERS - 1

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

    name = "fuse"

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
        left = leftovers.computing_in(module, self.functions)
        ops = (x for x in left if not (x.name.startswith("tosa.") or x.name in expansions.RULES))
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
        """Returns the TOSA and hip-ep ops that could not be written in ops of the table."""
        if self.planner not in PLANNERS:
            raise Error(f"unknown fusion planner '{self.planner}'; known: {', '.join(PLANNERS)}")
        convention = NativeConvention(module, self.arch)
        names = tuple(map(dispatch.symbol, dispatch.chosen_functions(module, self.functions)))
        tosa = ConvertTosa(functions=self.functions).rewrite(module)
        NameExtents(functions=self.functions).rewrite(module)
        others = ExpandOnnx(functions=self.functions).rewrite(module)
        attention = ExpandAttention(functions=self.functions).rewrite(module)
        quantized = ExpandQuantized(functions=self.functions).rewrite(module)
        if self.merge_siblings and self.planner == "graph":
            MergeSiblings(functions=self.functions).rewrite(module)
        graphs: Iterable[Graph] = map(_without_wide_concats, graphs_in(module, names))
        catalogues: dict[Graph, Catalogue] = {}
        if path := self.plan or self.save_plan:
            graphs = list(graphs)
            if (count := sum(not dispatch.is_body(graph.function) for graph in graphs)) != 1:
                raise Error(f"a plan is for one block, but {count} are to be fused", str(path))
            catalogues = {graph: Catalogue(graph, source) for graph in graphs}
        for graph in graphs:
            plan = complete(graph, PLANNERS[self.planner](graph, typical_gpu(self.arch)))
            if decisions is None:
                outline(graph, plan, convention)
                continue
            catalogue = catalogues.get(graph) or Catalogue(graph, source)
            if self.plan:
                # Checking a plan takes the lowering, which is slow to import.
                from rocfuse.passes.fusion.plan_file import replay

                plan = replay(Path(self.plan), catalogue, [*catalogues.values()], plan, convention)
            decisions.add(catalogue, plan, outline(graph, plan, convention))
        if self.save_plan and decisions is not None:
            plan_format.write(Path(self.save_plan), decisions.whole_graph())
        return [*tosa, *others, *attention, *quantized]


def _without_wide_concats(graph: Graph) -> Graph:
    """Make a concat of concats of each one that has more inputs than a kernel can be passed."""
    wide = [n for n in graph.nodes if n.name == "tensor.concat" and len(n.inputs) > _MOST_PARTS]
    if not wide:
        return graph
    for node in wide:
        _split_concat(node)
    return Graph(graph.function, mlir.ops_in(graph.terminator.operation.block))


def _split_concat(node: FusionNode) -> None:
    assert node.op is not None
    axis, build = node.op["dim"], Builder(None)
    parts: Sequence[ir.Value] = list(node.operation.operands)
    with ir.InsertionPoint(node.operation), node.location:
        while len(parts) > 1:
            starts = range(0, len(parts), _MOST_PARTS)
            parts = [build.concat(parts[n : n + _MOST_PARTS], axis) for n in starts]
    node.operation.result.replace_all_uses_with(parts[0])
    node.operation.erase()
