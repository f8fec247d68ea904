"""The record of the reduction family."""

from collections.abc import Iterable

from rocfuse.dialects.perf_config import Config, ReductionConfig
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.reduction.defaults import reduction_config
from rocfuse.lowering.families.reduction.schedule import Reduction
from rocfuse.lowering.families.reduction.space import reduction_space
from rocfuse.lowering.variants.sizes import ladder
from rocfuse.lowering.variants.variant import KernelVariant
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.values import Values


class ReductionFamily(Family[ReductionConfig]):
    configs = (ReductionConfig,)

    def accepts(self, graph: KernelGraph) -> bool:
        return bool(graph.reductions)

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        return reduction_config(next(iter(graph.reductions.values())), target)

    def schedule(
        self, graph: KernelGraph, config: ReductionConfig, target: Architecture, fast: bool
    ) -> Schedule:
        return Reduction(graph, config, target)

    def variants(
        self, graph: KernelGraph, values: Values, target: Architecture
    ) -> list[KernelVariant]:
        rows = next(iter(graph.reductions.values())).at(values)
        return ladder(rows.count * rows.length, lambda at: reduction_config(rows.at(at), target))

    def space(
        self, graph: KernelGraph, default: ReductionConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[ReductionConfig, float]]:
        return reduction_space(graph, card, values)
