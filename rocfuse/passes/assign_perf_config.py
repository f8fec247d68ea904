"""`--assign-perf-config`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.lowering import defaults
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.lower import architecture_of, config_of, schedule_for
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.base import DEFAULT_ARCH, Pass


@dataclass(frozen=True)
class AssignPerfConfig(Pass):
    """Give every kernel a perf_config, and check those that it finds.

    Kernels behind `rocfuse.dispatch` get one that suits their shape and target. Other elementwise
    kernels get hip-ep's fixed one.
    """

    name: ClassVar[str] = "assign-perf-config"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""

    def rewrite(self, module: ir.Operation) -> None:
        kernels.retarget(module, self.arch, DEFAULT_ARCH)
        dispatches = kernels.dispatches_by_kernel(module)
        chosen: dict[Hashable, ir.Attribute] = {}
        for kernel in dispatch.kernels_in(module):
            with mlir.located(kernel.location):
                graph, target = KernelGraph.of(kernel), architecture_of(kernel)
                _adopt_config_of_anchor(kernel)
                if dispatch.PERF_CONFIG in kernel.attributes:
                    schedule_for(graph, config_of(kernel), target)
                    continue
                ops = dispatches[dispatch.symbol(kernel)]
                is_ours = bool(ops) and all(op.name == dispatch.DISPATCH for op in ops)
                choose = defaults.tuned_config if is_ours else defaults.hip_ep_config
                key = (graph.signature(), target.name, is_ours)
                if key not in chosen:
                    chosen[key] = ir.StringAttr.get(str(choose(graph, target)))
                kernel.attributes[dispatch.PERF_CONFIG] = chosen[key]


def _adopt_config_of_anchor(kernel: ir.Operation) -> None:
    """A config written on an op, as rocMLIR has it, is the config of the op's kernel."""
    for op in mlir.ops_in(mlir.body_of(kernel)):
        if dispatch.PERF_CONFIG in op.attributes and dispatch.PERF_CONFIG not in kernel.attributes:
            kernel.attributes[dispatch.PERF_CONFIG] = op.attributes[dispatch.PERF_CONFIG]
