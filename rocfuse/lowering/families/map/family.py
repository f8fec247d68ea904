"""The record of the map family."""

from collections.abc import Iterable

from rocfuse.dialects.perf_config import (
    Config,
    ElementwiseConfig,
    TransposeConfig,
)
from rocfuse.lowering.analysis.formulas import map_formulas
from rocfuse.lowering.analysis.kernel_graph import KernelGraph
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.base import Family
from rocfuse.lowering.families.map.defaults import elementwise_config, transpose_config
from rocfuse.lowering.families.map.elementwise import Elementwise
from rocfuse.lowering.families.map.space import elementwise_space, transpose_space
from rocfuse.lowering.families.map.transpose import Transpose, TransposePlan, plan_transpose
from rocfuse.support.errors import Error
from rocfuse.targets.architectures import Architecture
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in
from rocfuse.types.extents.values import Values

MapConfig = ElementwiseConfig | TransposeConfig


class MapFamily(Family[MapConfig]):
    configs = (ElementwiseConfig, TransposeConfig)

    def accepts(self, graph: KernelGraph) -> bool:
        return True

    def default(self, graph: KernelGraph, target: Architecture, plain_abi: bool) -> Config:
        if plain_abi and graph.kind == "elementwise":
            return ElementwiseConfig()  # hip-ep's fixed config
        formulas = map_formulas(graph)
        if (plan := plan_transpose(graph, formulas)) is not None:
            return transpose_config(plan, target)
        return elementwise_config(formulas, target)

    def schedule(
        self, graph: KernelGraph, config: MapConfig, target: Architecture, fast: bool
    ) -> Schedule:
        formulas = map_formulas(graph)
        plan = plan_transpose(graph, formulas)
        if isinstance(config, ElementwiseConfig):
            if plan is not None and (turned := _as_transpose(config, plan, target)):
                return Transpose(plan, turned, target)
            return Elementwise(formulas, config, target)
        if plan is None:
            raise Error("it reads no input across its results")
        return Transpose(plan, config, target)

    def space(
        self, graph: KernelGraph, default: MapConfig, card: Gpu, values: Values
    ) -> Iterable[tuple[MapConfig, float]]:
        space = transpose_space if isinstance(default, TransposeConfig) else elementwise_space
        return space(graph, card, values)


def _as_transpose(
    config: ElementwiseConfig, plan: TransposePlan, target: Architecture
) -> TransposeConfig | None:
    """`elem:` fixes the grid, so a transpose goes through LDS only if such tiles cover it."""
    if symbols_in(plan.along.extent, plan.across.extent):
        return None
    shapes = [
        (config.tile // write, write)
        for write in range(2, min(config.tile // 2, plan.along.extent, 256) + 1)
        if config.tile % write == 0
        and plan.along.extent % write == 0
        and plan.across.extent % (config.tile // write) == 0
    ]
    staged_bytes = config.tile * sum(term.dtype.bytes for term in plan.staged)
    fits = staged_bytes <= target.lds_bytes // 2 and config.tile <= 1024 * config.waves
    return TransposeConfig(*max(shapes, key=min), config.waves) if shapes and fits else None
