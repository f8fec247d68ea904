"""`--even-workgroups`: kernels get one size of workgroup, so that they can share a launch."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from rocfuse.dialects import dispatch
from rocfuse.dialects.perf_config import Config
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.families.registry import owner_of, schedule_for
from rocfuse.lowering.lower import architecture_of, config_of
from rocfuse.mlir import ir
from rocfuse.passes.infra import kernels, leftovers
from rocfuse.passes.infra.base import Pass
from rocfuse.support.errors import Error


@dataclass(frozen=True)
class EvenWorkgroups(Pass):
    """Give as many dispatches as possible the same number of waves, and change no bit of a result."""

    name: ClassVar[str] = "even-workgroups"

    keep: tuple[str, ...] = ()
    """The kernels whose config must stay as it is."""

    def rewrite(self, module: ir.Operation) -> leftovers.Leftovers:
        calls, left = kernels.dispatches_by_kernel(module), []
        subjects = []
        for function in dispatch.kernels_in(module):
            if dispatch.PERF_CONFIG in function.attributes:
                subjects.append(_Kernel(function, len(calls[dispatch.symbol(function)])))
            else:
                left.append(leftovers.at(function, "needs --assign-perf-config first"))
        usual = Counter[int]()
        for kernel in subjects:
            usual[kernel.waves] += kernel.dispatches
        options = [
            {x: config for x in subjects if (config := x.with_waves(waves, self.keep))}
            for waves, _ in usual.most_common()
        ]
        best = max(options, key=lambda own: sum(x.dispatches for x in own), default={})
        for kernel, config in best.items():
            if config != kernel.config:
                kernel.function.attributes[dispatch.PERF_CONFIG] = ir.StringAttr.get(str(config))
        return left


class _Kernel:
    def __init__(self, function: ir.Operation, dispatches: int) -> None:
        self.function, self.dispatches = function, dispatches
        self.graph, self.target = KernelGraph.of(function), architecture_of(function)
        self.config = config_of(function)
        self.waves = self._waves_under(self.config)

    def with_waves(self, waves: int, keep: tuple[str, ...]) -> Config | None:
        if waves == self.waves:
            return self.config
        if dispatch.symbol(self.function) not in keep:
            with suppress(Error):
                config = owner_of(self.config).with_waves(self.graph, self.config, waves, self.target)
                return config if config and self._waves_under(config) == waves else None
        return None

    def _waves_under(self, config: Config) -> int:
        return schedule_for(self.graph, config, self.target).threads // self.target.wave_size
