"""`--assign-perf-config`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

from rocfuse import mlir
from rocfuse.dialects import dispatch
from rocfuse.dialects.perf_config import Config, GemmConfig
from rocfuse.errors import Error
from rocfuse.lowering import defaults
from rocfuse.lowering.kernel_graph import KernelGraph
from rocfuse.lowering.lower import architecture_of, config_of, schedule_for
from rocfuse.mlir import ir
from rocfuse.passes import kernels
from rocfuse.passes.base import DEFAULT_ARCH, Pass
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir


@dataclass(frozen=True)
class AssignPerfConfig(Pass):
    """Give every kernel a perf_config, and check those that it finds.

    Kernels behind `rocfuse.dispatch` get one that suits their shape and target. Other elementwise
    kernels get hip-ep's fixed one. A module that nothing has fused yet is fused as hip-ep would.
    """

    name: ClassVar[str] = "assign-perf-config"

    arch: str | None = None
    """Replaces each kernel's `rock.arch`."""

    def rewrite(self, module: ir.Operation) -> None:
        if not dispatch.kernels_in(module) and not kernels.dispatches_by_kernel(module):
            HipFuseRocmlir(DEFAULT_ARCH if self.arch is None else self.arch).rewrite(module)
        kernels.retarget(module, self.arch, DEFAULT_ARCH)
        dispatches = kernels.dispatches_by_kernel(module)
        chosen: dict[Hashable, ir.Attribute] = {}
        for kernel in dispatch.kernels_in(module):
            with mlir.located(kernel.location):
                graph, target = KernelGraph.of(kernel), architecture_of(kernel)
                _adopt_config_of_anchor(kernel)
                ops = dispatches[dispatch.symbol(kernel)]
                is_ours = bool(ops) and all(op.name == dispatch.DISPATCH for op in ops)
                if dispatch.PERF_CONFIG in kernel.attributes:
                    config = config_of(kernel)
                    if not is_ours:
                        _require_plain_abi(config)
                    schedule_for(graph, config, target)
                    continue
                choose = defaults.tuned_config if is_ours else defaults.hip_ep_config
                key = (graph.signature(), target.name, is_ours)
                if key not in chosen:
                    chosen[key] = ir.StringAttr.get(str(choose(graph, target)))
                kernel.attributes[dispatch.PERF_CONFIG] = chosen[key]


def _require_plain_abi(config: Config) -> None:
    if isinstance(config, GemmConfig) and (config.split_k > 1 or config.stream_k):
        key = "streamK=1" if config.stream_k else f"splitKFactor={config.split_k}"
        raise Error(f"{key} needs a workspace, which '{dispatch.HIP_EP_DISPATCH}' does not have")


def _adopt_config_of_anchor(kernel: ir.Operation) -> None:
    """A config written on an op, as rocMLIR has it, is the config of the op's kernel."""
    for op in mlir.ops_in(mlir.body_of(kernel)):
        if dispatch.PERF_CONFIG in op.attributes and dispatch.PERF_CONFIG not in kernel.attributes:
            kernel.attributes[dispatch.PERF_CONFIG] = op.attributes[dispatch.PERF_CONFIG]
