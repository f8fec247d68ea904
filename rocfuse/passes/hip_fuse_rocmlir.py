"""`--hip-fuse-rocmlir`, a drop-in for hip-ep's pass of that name."""

from dataclasses import dataclass
from typing import ClassVar

from rocfuse.mlir import ir
from rocfuse.passes.base import DEFAULT_ARCH, Pass
from rocfuse.passes.fusion.chains import plan_chains
from rocfuse.passes.fusion.conventions import HipEpConvention
from rocfuse.passes.fusion.graph import DEFAULT_FUNCTIONS, collector_paused, graphs_in
from rocfuse.passes.fusion.outline import outline


@dataclass(frozen=True)
class HipFuseRocmlir(Pass):
    """Outline hip-ep's chains and epilogues as kernels behind hip.rocmlir."""

    name: ClassVar[str] = "hip-fuse-rocmlir"

    arch: str = DEFAULT_ARCH
    functions: tuple[str, ...] = DEFAULT_FUNCTIONS

    @collector_paused()
    def rewrite(self, module: ir.Operation) -> None:
        convention = HipEpConvention(module, self.arch)
        for graph in graphs_in(module, self.functions, symbols=False):
            outline(graph, plan_chains(graph), convention)
