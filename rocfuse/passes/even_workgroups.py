"""`--even-workgroups`: kernels get the size of workgroup that suits a persistent kernel."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families.registry import owner_of, schedule_for
from rocfuse.lowering.lower import architecture_of, config_of
from rocfuse.mlir import ir
from rocfuse.passes.infra import leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.support.errors import Error

_THREADS = 256
"""With fewer there are more tiles to claim and to count. With more, fewer can stand ready."""


@dataclass(frozen=True)
class EvenWorkgroups(Pass):
    """Bring workgroups to at most 256 threads, and tiny ones nearer to that, if no bit changes."""

    name: ClassVar[str] = "even-workgroups"

    keep: tuple[str, ...] = ()
    """The kernels whose config must stay as it is."""

    def rewrite(self, module: ir.Operation) -> leftovers.Leftovers:
        left = []
        for function in dispatch.kernels_in(module):
            if dispatch.PERF_CONFIG not in function.attributes:
                left.append(leftovers.at(function, "needs --assign-perf-config first"))
            elif dispatch.symbol(function) not in self.keep:
                _even(function)
        return left


def _even(function: ir.Operation) -> None:
    graph, target, config = KernelGraph.of(function), architecture_of(function), config_of(function)
    with suppress(Error):  # not every tile can be shared among so many waves
        even = owner_of(config).with_waves(graph, config, _THREADS // target.wave_size, target)
        if even and even != config and schedule_for(graph, even, target).threads <= _THREADS:
            function.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(str(even))
