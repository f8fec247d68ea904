"""`--hip-fuse-rocmlir`, a drop-in for hip-ep's pass of that name."""

from dataclasses import dataclass

from rocfuse.dialects import dispatch, table
from rocfuse.dialects.definition import Trait
from rocfuse.mlir import ir
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.conventions import HipEpConvention
from rocfuse.passes.fusion.graph import DEFAULT_FUNCTIONS, collector_paused, graphs_in
from rocfuse.passes.fusion.outline import outline
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import DEFAULT_ARCH, Pass
from rocfuse.passes.infra.leftovers import Leftovers


@dataclass(frozen=True)
class HipFuseRocmlir(Pass):
    """Outline hip-ep's chains and epilogues as kernels behind hip.rocmlir."""

    name = "hip-fuse-rocmlir"

    arch: str = DEFAULT_ARCH
    functions: tuple[str, ...] = DEFAULT_FUNCTIONS

    @collector_paused()
    def rewrite(self, module: ir.Operation) -> Leftovers:
        convention = HipEpConvention(module, self.arch)
        for graph in graphs_in(module, self.functions, symbols=False):
            outline(graph, plan_chains(graph), convention)
        return leftovers.without_kernels(module, self.functions) or self._left_to_hip_ep(module)

    def _left_to_hip_ep(self, module: ir.Operation) -> Leftovers:
        """Report the unfused ops that hip-ep's own pass might have fused."""
        fusible = {x for x in table.names_with(Trait.CHAINED) if not table.TABLE[x].is_reshape}
        return [
            leftovers.at(op, complaint)
            for function in dispatch.functions_in(module)
            if dispatch.symbol(function) in self.functions
            for op in leftovers.computing_ops(function)
            if op.name in fusible and (complaint := table.unknown_attribute(op))
        ]
